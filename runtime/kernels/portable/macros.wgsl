{# The kernels in this folder keep to the part of WGSL that cuda/frame.cu makes valid C++: `let` and `var` without
   types, conversions written as calls, and float literals that end in f. #}

{# Two ways to combine operands, for `all_reduce`. #}
{% macro add(a, b) %}{{ a }} + {{ b }}{% endmacro %}
{% macro maximum(a, b) %}max({{ a }}, {{ b }}){% endmacro %}

{# Combine `value` over each run of `lanes` invocations, in a fixed order, and give them all the result. It needs a
   workgroup array `scratch` with a slot for each invocation. With `shuffles`, each warp first combines its own. #}
{% macro all_reduce(value, combine, lanes, shuffles=false) %}
{% if shuffles %}
{% for distance in (16, 8, 4, 2, 1) %}
  {
    let other = subgroupShuffleXor({{ value }}, {{ distance }});
    {{ value }} = {{ combine(value, "other") }};
  }
{% endfor %}
{% if lanes > 32 %}
  scratch[thread] = {{ value }};
  workgroupBarrier();
  {{ value }} = scratch[thread - thread % {{ lanes }}];
{% for warp_start in range(32, lanes, 32) %}
  {{ value }} = {{ combine(value, lane_slot(lanes, warp_start)) }};
{% endfor %}
  workgroupBarrier();
{% endif %}
{% else %}
  scratch[thread] = {{ value }};
  workgroupBarrier();
  for (var half = {{ lanes // 2 }}; half > 0; half = half / 2) {
    if (thread % {{ lanes }} < half) {
      scratch[thread] = {{ combine("scratch[thread]", "scratch[thread + half]") }};
    }
    workgroupBarrier();
  }
  {{ value }} = scratch[thread - thread % {{ lanes }}];
  workgroupBarrier();
{% endif %}
{% endmacro %}

{# The slot of invocation number `lane` in this invocation's run. #}
{% macro lane_slot(lanes, lane) %}scratch[thread - thread % {{ lanes }} + {{ lane }}]{% endmacro %}

{# Finds the `mean` and the `scale` of a norm of row `row`, which a run of `lanes` invocations shares. #}
{% macro row_statistics(element, width, lanes, centered, epsilon, shuffles) %}
  var mean = 0.0f;
{% if centered %}
  for (var column = thread % {{ lanes }}; column < {{ width }}; column += {{ lanes }}) {
    mean += {{ element }}(row, column);
  }
{{ all_reduce("mean", add, lanes, shuffles) }}
  mean = mean / f32({{ width }});
{% endif %}
  var squares = 0.0f;
  for (var column = thread % {{ lanes }}; column < {{ width }}; column += {{ lanes }}) {
    let x = {{ element }}(row, column) - mean;
    squares += x * x;
  }
{{ all_reduce("squares", add, lanes, shuffles) }}
  let scale = 1.0f / sqrt(squares / f32({{ width }}) + {{ epsilon | f32 }});
{% endmacro %}

{% macro put_normalized(put, element, width, lanes) %}
  for (var column = thread % {{ lanes }}; column < {{ width }}; column += {{ lanes }}) {
    {{ put }}(row, column, ({{ element }}(row, column) - mean) * scale);
  }
{% endmacro %}

{# A float as an unsigned integer that sorts as the float does. #}
{% macro ordered_bits(x) -%}
  select(~to_bits({{ x }}), to_bits({{ x }}) | 0x80000000u, to_bits({{ x }}) < 0x80000000u)
{%- endmacro %}

{# Scrambles an unsigned variable, as runtime/generation/sampling.py does for its noise. #}
{% macro hash(x) %}
      {{ x }} = ({{ x }} ^ ({{ x }} >> 16u)) * 0x7feb352du;
      {{ x }} = ({{ x }} ^ ({{ x }} >> 15u)) * 0x846ca68bu;
      {{ x }} = {{ x }} ^ ({{ x }} >> 16u);
{% endmacro %}

{# Leave the greatest `best`, and the least `token` that has it, in scores[0] and tokens[0]. #}
{% macro arg_max(threads) %}
  scores[thread] = best;
  tokens[thread] = token;
  workgroupBarrier();
  for (var half = {{ threads // 2 }}; half > 0; half = half / 2) {
    if (thread < half) {
      let rival = scores[thread + half];
      if (rival > scores[thread] || (rival == scores[thread] && tokens[thread + half] < tokens[thread])) {
        scores[thread] = rival;
        tokens[thread] = tokens[thread + half];
      }
    }
    workgroupBarrier();
  }
{% endmacro %}

{# Masked keys score HIDDEN. A running maximum starts at FLOOR, which is higher, so that they weigh nothing even in a
   row that has no other key. #}
{% set HIDDEN = "(-3.4e38f)" %}
{% set FLOOR = "(-3.0e38f)" %}

{# A dot product times the attention's scale, under its softcap if it has one. #}
{% macro scaled_dot(dot, geometry) -%}
  {% if geometry.softcap -%}
    {{ geometry.softcap | f32 }} * hyperbolic({{ dot }} * {{ (geometry.scale / geometry.softcap) | f32 }})
  {%- else -%}
    {{ dot }} * {{ geometry.scale | f32 }}
  {%- endif %}
{%- endmacro %}

{# An attention score from a dot product. `at` holds the arguments of the function `bias`. #}
{% macro score(dot, geometry, has_bias, at) -%}
  {% if has_bias -%}
    max({{ scaled_dot(dot, geometry) }} + bias({{ at }}), {{ HIDDEN }})
  {%- else -%}
    {{ scaled_dot(dot, geometry) }}
  {%- endif %}
{%- endmacro %}

{# The first key that a query at `position` sees. #}
{% macro first_key(geometry, position) -%}
  {% if geometry.window is none -%}
    0
  {%- else -%}
    max({{ position }} - {{ geometry.window - 1 }}, 0)
  {%- endif %}
{%- endmacro %}

{# Vector `index` of an array that is bound in vectors of four, as float32. #}
{% macro quad(array, index, cuda) -%}
  {% if cuda %}quad({{ array }}, {{ index }}){% else %}vec4f({{ array }}[{{ index }}]){% endif %}
{%- endmacro %}

{# Sums `NAME_term` over a head of `size` channels, for each function that is named in `sums` (see plan/fuse/heads.py).
   It leaves 32 partial sums in `scratch` for each of `heads` query heads, and then for one key head. `queries` and
   `keys` are each a function's name and its indices before the channel. #}
{% macro head_sums(sums, scratch, threads, size, heads, queries, keys) %}
{% set query_function, query_indices = queries %}
{% set key_function, key_indices = keys %}
{% if sums %}
  for (var i = thread; i < {{ 32 * (heads + 1) }}; i += {{ threads }}) {
    let head = i / 32;
    var part = 0.0f;
    part = 0.0f;
  {% if query_function in sums %}
    if (head < {{ heads }}) {
{{ add_head_terms(query_function, query_indices, size) }}
    }
  {% endif %}
  {% if key_function in sums %}
    if (head == {{ heads }}) {
{{ add_head_terms(key_function, key_indices, size) }}
    }
  {% endif %}
    {{ scratch }}[i] = part;
  }
  workgroupBarrier();
{% endif %}
{% endmacro %}

{# Within head_sums: adds every 32nd term of a head to `part`. #}
{% macro add_head_terms(function, indices, size) %}
{% for first in range(0, size, 32) %}
      part += select(
        0.0f, {{ function }}_term({{ indices }}, min(i % 32 + {{ first }}, {{ size - 1 }})),
        i % 32 < {{ size - first }});
{% endfor %}
{% endmacro %}

{# The total of the partial sums that head_sums left for `head`, as a further argument, if function `name` takes one. #}
{% macro summed(sums, name, scratch, head) -%}
  {% if name in sums -%}
    , {{ scratch }}[({{ head }}) * 32 + 0]
    {%- for part in range(1, 32) %} + {{ scratch }}[({{ head }}) * 32 + {{ part }}]{% endfor %}
  {%- endif %}
{%- endmacro %}
