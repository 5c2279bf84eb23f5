// Carries the state through the chunks that delta_short_solve.wgsl has prepared, in float32.
// The state is [request, head, value channel, key channel]. A workgroup owns some value channels (columns) of one head.
// Each slice of the key channels has an invocation for each column. `team` neighbours own as many columns together:
// each keeps its share of the slice for all of them in registers, so that it reads fewer keys from workgroup memory.
// An invocation's column m is that of lane ^ m. The past and the present may be one buffer.
{% from "webgpu/delta_short_macros.wgsl" import load_tiles, store_tiles %}
{# Loads what the chunk from token `start` needs. It is used only after the chunk before it is done. #}
{% macro load_chunk(declare, start) %}
{{ load_tiles(declare, start, geometry, row_vectors, passes, in_arrays) }}
{% for t in range(chunk) %}
{% set token = "min(%s + %d, end - 1)" % (start, t) %}
{% if in_arrays %}
  {{ declare }} value{{ t }} = values[({{ token }} * {{ geometry.heads }} + h) * {{ row_items }} + item];
{% else %}
  {{ declare }} value{{ t }} = value({{ token }}, h, column);
{% endif %}
{% endfor %}
  {{ declare }} own_factor = load_factor(row + min(thread, {{ layout.size - 1 }}));
{% endmacro %}
{# The sum over a column's slices of part number `part`. #}
{% macro total(part) -%}
  ({% for other in range(slices) -%}
    {{ " + " if other }}parts[({{ part }}) * {{ threads }} + {{ other * columns }} + lane]
  {%- endfor %})
{%- endmacro %}
{# Stores the team's sum for the invocation's own column, from the sums `name`_m for each member's column m. #}
{% macro store_part(part, name) %}
{% for distance in team_distances %}
{% for m in range(distance) %}
    {{ name }}_{{ m }} += subgroupShuffleXor({{ name }}_{{ m + distance }}, {{ distance }}u);
{% endfor %}
{% endfor %}
    parts[{{ part * threads }} + thread] = {{ name }}_0;
{% endmacro %}
  {{ shared("tiles", "vec4f", 2 * chunk * row_vectors) }}
  {{ shared("parts", "f32", 2 * chunk * threads) }}
  {{ shared("factor", "f32", 2 * layout.padded_size) }}
  let lane = thread % {{ columns }};
  let slice = thread / {{ columns }};
  let first_vector = slice * {{ team * own_vectors }} + lane % {{ team }};
  let own_column = group % {{ groups_per_head }} * {{ columns }} + lane;
  let column = min(own_column, {{ geometry.value_size - 1 }});
  let item = {{ "column / 2" if in_words else "column" }};  // of a row of `values`
  let h = group / {{ groups_per_head }} % {{ geometry.heads }};
  let b = group / {{ groups_per_head * geometry.heads }};
{% for m in range(team) %}
  let state_row{{ m }} = ((b * {{ geometry.heads }} + h) * {{ geometry.value_size }}
      + min(own_column ^ {{ m }}, {{ geometry.value_size - 1 }})) * {{ geometry.key_size }};
{% for i in range(own_vectors) %}
  var state{{ m }}_{{ i }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
  {% for c in "xyzw" if has_past %}
  {% set d = "4 * first_vector + %d" % (4 * team * i + loop.index0) %}
  if ({{ d }} < {{ geometry.key_size }}) { state{{ m }}_{{ i }}.{{ c }} = load_past(state_row{{ m }} + {{ d }}); }
  {% endfor %}
{% endfor %}
{% endfor %}
  let begin = as_uniform(thread, first(b));
  let end = as_uniform(thread, first(b + 1));

  if (begin < end) {
  var row = ((begin / {{ chunk }} + b) * {{ geometry.heads }} + h) * {{ layout.size }};
{{ load_chunk("var", "begin") }}
  var parity = 0;
  for (var start = begin; start < end; start += {{ chunk }}) {
    parity ^= 1;
    let half = parity * {{ layout.padded_size }};  // of `factor`. Slower invocations may still read the other
{{ store_tiles(chunk, geometry, row_vectors, row_vectors, passes, in_words) }}
    if (thread < {{ layout.size }}) { factor[half + thread] = own_factor; }
{% for t in range(chunk) %}
{% if in_words %}
    var delta{{ t }} = unpack2x16float(value{{ t }} >> (u32(column) % 2u * 16u)).x;
{% else %}
    var delta{{ t }} = f32(value{{ t }});
{% endif %}
{% endfor %}
    workgroupBarrier();
    row += select(0, {{ geometry.heads * layout.size }}, start + {{ chunk }} < end);
{{ load_chunk("", "start + %d" % chunk) }}

    // The slice's part of S k and of S q, for each token.
{% for t in range(chunk) %}
{% for sum, tile, first_row in products %}
{% for i in range(own_vectors) %}
{% set vector = "%s%d_%d" % (tile, t, i) %}
    let {{ vector }} = tiles[first_vector + {{ (first_row + t) * row_vectors + team * i }}];
{% for m in range(team) %}
    {{ "var" if i == 0 }} {{ sum }}{{ t }}_{{ m }} = {{ "%s%d_%d +" % (sum, t, m) if i }}
      {% for c in "xyzw" %}{{ " + " if c != "x" }}state{{ m }}_{{ i }}.{{ c }} * {{ vector }}.{{ c }}{% endfor %};
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}
{% for t in range(chunk) %}
{{ store_part(t, "read%d" % t) }}
{% if geometry.delta %}
{{ store_part(chunk + t, "recalled%d" % t) }}
{% endif %}
{% endfor %}
    workgroupBarrier();

    // What each token writes, by forward substitution.
{% for t in range(chunk) %}
    delta{{ t }} *= factor[half + {{ layout.on_value + t }}];
{% if geometry.delta %}
    delta{{ t }} -= factor[half + {{ layout.on_recalled + t }}] * {{ total(chunk + t) }};
{% for s in range(t) %}
    delta{{ t }} -= factor[half + {{ layout.overlaps + t * chunk + s }}] * delta{{ s }};
{% endfor %}
{% endif %}
{% endfor %}

    // The slices take turns with the outputs.
{% for first_token in range(0, chunk, slices) %}
    {
      let t = min({{ first_token }} + slice, {{ chunk - 1 }});
      var result = factor[half + {{ layout.on_read }} + t] * {{ total("t") }};
{% for s in range([first_token + slices, chunk] | min) %}
      result += select(0.0f, factor[half + {{ layout.scores + s }} + t * {{ chunk }}] * delta{{ s }}, {{ s }} <= t);
{% endfor %}
      if ({{ first_token }} + slice < min(end - start, {{ chunk }}) && own_column == column) {
        put(start + t, h, column, result);
      }
    }
{% endfor %}

    // The state after the chunk.
{% for m in range(team) if geometry.gated %}
{% for i in range(own_vectors) %}
    state{{ m }}_{{ i }} = factor[half + {{ layout.on_state }}] * state{{ m }}_{{ i }};
{% endfor %}
{% endfor %}
{% for t in range(chunk) %}
    let written{{ t }}_0 = factor[half + {{ layout.on_delta + t }}] * delta{{ t }};
{% for distance in team_distances | reverse %}
{% for m in range(distance) %}
    let written{{ t }}_{{ m + distance }} = subgroupShuffleXor(written{{ t }}_{{ m }}, {{ distance }}u);
{% endfor %}
{% endfor %}
{% for i in range(own_vectors) %}
{% for m in range(team) %}
{% if keeps_keys %}
    state{{ m }}_{{ i }} += written{{ t }}_{{ m }} * keys{{ t }}_{{ i }};
{% else %}
    state{{ m }}_{{ i }} += written{{ t }}_{{ m }} * tiles[first_vector + {{ (chunk + t) * row_vectors + team * i }}];
{% endif %}
{% endfor %}
{% endfor %}
{% endfor %}
{% if not keeps_keys %}
    workgroupBarrier();
{% endif %}
  }
  }

{% for m in range(team) %}
  if ((own_column ^ {{ m }}) < {{ geometry.value_size }}) {
{% for i in range(own_vectors) %}
{% for c in "xyzw" %}
  {% set d = "4 * first_vector + %d" % (4 * team * i + loop.index0) %}
    if ({{ d }} < {{ geometry.key_size }}) { store_present(state_row{{ m }} + {{ d }}, state{{ m }}_{{ i }}.{{ c }}); }
{% endfor %}
{% endfor %}
  }
{% endfor %}
