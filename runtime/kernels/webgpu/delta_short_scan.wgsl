// Carries the state through the chunks that delta_short_solve.wgsl has prepared, in float32.
// The state is [request, head, value channel, key channel]. A workgroup owns some value channels (columns) of one head.
// An invocation keeps one slice of a column's key channels in registers, so the past and the present may be one buffer.
// Neighbouring invocations have the same slice, and so read the same words of workgroup memory.
{% from "webgpu/delta_short_macros.wgsl" import load_tiles, store_tiles %}
{# Loads what the chunk from token `start` needs. It is used only after the chunk before it is done. #}
{% macro load_chunk(declare, start) %}
{{ load_tiles(declare, start, geometry, row_vectors, passes) }}
{% for t in range(chunk) %}
  {{ declare }} value{{ t }} = value(min({{ start }} + {{ t }}, end - 1), h, column);
{% endfor %}
  {{ declare }} own_factor = load_factor(row + min(thread, {{ layout.size - 1 }}));
{% endmacro %}
{# The sum over a column's slices of part number `part`. #}
{% macro total(part) -%}
  ({% for other in range(slices) -%}
    {{ " + " if other }}parts[({{ part }}) * {{ threads }} + {{ other * columns }} + lane]
  {%- endfor %})
{%- endmacro %}
  {{ shared("queries", "vec4f", chunk * row_vectors) }}
  {{ shared("keys", "vec4f", chunk * row_vectors) }}
  {{ shared("parts", "f32", 2 * chunk * threads) }}
  {{ shared("factor", "f32", threads) }}
  let lane = thread % {{ columns }};
  let slice = thread / {{ columns }};
  let first_vector = slice * {{ slice_vectors }};
  let own_column = group % {{ groups_per_head }} * {{ columns }} + lane;
  let column = min(own_column, {{ geometry.value_size - 1 }});
  let h = group / {{ groups_per_head }} % {{ geometry.heads }};
  let b = group / {{ groups_per_head * geometry.heads }};
  let state_row = ((b * {{ geometry.heads }} + h) * {{ geometry.value_size }} + column) * {{ geometry.key_size }};
{% for i in range(slice_vectors) %}
  var state{{ i }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
  {% for c in "xyzw" if has_past %}
  {% set d = "4 * first_vector + %d" % (4 * i + loop.index0) %}
  if ({{ d }} < {{ geometry.key_size }}) { state{{ i }}.{{ c }} = load_past(state_row + {{ d }}); }
  {% endfor %}
{% endfor %}
  let begin = as_uniform(thread, first(b));
  let end = as_uniform(thread, first(b + 1));

  if (begin < end) {
  var row = ((begin / {{ chunk }} + b) * {{ geometry.heads }} + h) * {{ layout.size }};
{{ load_chunk("var", "begin") }}
  for (var start = begin; start < end; start += {{ chunk }}) {
{{ store_tiles(chunk, row_vectors, row_vectors, passes) }}
    factor[thread] = own_factor;
{% for t in range(chunk) %}
    var delta{{ t }} = value{{ t }};
{% endfor %}
    workgroupBarrier();
    row += select(0, {{ geometry.heads * layout.size }}, start + {{ chunk }} < end);
{{ load_chunk("", "start + %d" % chunk) }}

    // The slice's part of S k and of S q, for each token.
{% for i in range(slice_vectors) %}
{% for t in range(chunk) %}
{% for sum, tile in products %}
    let {{ tile }}{{ t }}_{{ i }} = {{ tile }}[first_vector + {{ t * row_vectors + i }}];
    {{ "var" if i == 0 }} {{ sum }}{{ t }} = {{ "%s%d +" % (sum, t) if i }}
      {% for c in "xyzw" %}{{ " + " if c != "x" }}state{{ i }}.{{ c }} * {{ tile }}{{ t }}_{{ i }}.{{ c }}{% endfor %};
{% endfor %}
{% endfor %}
{% endfor %}
{% for t in range(chunk) %}
    parts[{{ t * threads }} + thread] = read{{ t }};
{% if geometry.delta %}
    parts[{{ (chunk + t) * threads }} + thread] = recalled{{ t }};
{% endif %}
{% endfor %}
    workgroupBarrier();

    // What each token writes, by forward substitution.
{% for t in range(chunk) %}
    delta{{ t }} *= factor[{{ layout.on_value + t }}];
{% if geometry.delta %}
    delta{{ t }} -= factor[{{ layout.on_recalled + t }}] * {{ total(chunk + t) }};
{% for s in range(t) %}
    delta{{ t }} -= factor[{{ layout.overlaps + t * chunk + s }}] * delta{{ s }};
{% endfor %}
{% endif %}
{% endfor %}

    // The slices take turns with the outputs.
{% for first_token in range(0, chunk, slices) %}
    {
      let t = min({{ first_token }} + slice, {{ chunk - 1 }});
      var result = factor[{{ layout.on_read }} + t] * {{ total("t") }};
{% for s in range([first_token + slices, chunk] | min) %}
      result += select(0.0f, factor[{{ layout.scores + s }} + t * {{ chunk }}] * delta{{ s }}, {{ s }} <= t);
{% endfor %}
      if ({{ first_token }} + slice < min(end - start, {{ chunk }}) && own_column == column) {
        put(start + t, h, column, result);
      }
    }
{% endfor %}

    // The state after the chunk.
{% for i in range(slice_vectors) if geometry.gated %}
    state{{ i }} = factor[{{ layout.on_state }}] * state{{ i }};
{% endfor %}
{% for t in range(chunk) %}
    let written{{ t }} = factor[{{ layout.on_delta + t }}] * delta{{ t }};
{% for i in range(slice_vectors) %}
    state{{ i }} += written{{ t }} * keys[first_vector + {{ t * row_vectors + i }}];
{% endfor %}
{% endfor %}
    workgroupBarrier();
  }
  }

  if (own_column != column) { return; }
{% for i in range(slice_vectors) %}
{% for c in "xyzw" %}
  {% set d = "4 * first_vector + %d" % (4 * i + loop.index0) %}
  if ({{ d }} < {{ geometry.key_size }}) { store_present(state_row + {{ d }}, state{{ i }}.{{ c }}); }
{% endfor %}
{% endfor %}
