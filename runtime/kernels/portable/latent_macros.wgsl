{# What the three kernels of latent attention share. A workgroup's queries are a few heads of a few tokens of one list.
   out is [lists, tokens, heads, head size]. partials is [lists, tokens, heads, splits, value size + 8]: the
   weighted values, the maximum score, the sum of the weights, and padding. #}

{# Finds the workgroup's list `b`, its first token and head, and its keys: every `splits`-th tile of 64 from `begin` up
   to `end`. The last tokens, which see the most keys, come first. #}
{% macro take_work(tiling, splits) %}
  let split = group % {{ splits }};
  let first_head = group / {{ splits }} % {{ tiling.head_blocks }} * {{ tiling.heads }};
  let token_block = group / {{ splits * tiling.head_blocks }};
  let token_blocks = (SEQUENCE + {{ tiling.tokens - 1 }}) / {{ tiling.tokens }};
  let b = token_block / token_blocks;
  let first_token = (token_blocks - 1 - token_block % token_blocks) * {{ tiling.tokens }};
  let last_token = min(first_token + {{ tiling.tokens }}, SEQUENCE) - 1;
  let begin = as_uniform(thread, first_key(b, first_token)) + 64 * split;
  let end = as_uniform(thread, end_key(b, last_token));
{% if splits > 1 %}
  if (begin >= end) { return; }
{% endif %}
{% endmacro %}

{# The token and the head of the workgroup's query number `query`. One that does not exist repeats another. #}
{% macro token_of(tiling, query) -%}
  min(first_token + ({{ query }}) / {{ tiling.heads }}, last_token)
{%- endmacro %}
{% macro head_of(geometry, tiling, query) -%}
  min(first_head + ({{ query }}) % {{ tiling.heads }}, {{ geometry.heads - 1 }})
{%- endmacro %}
{% macro exists(geometry, tiling, query) -%}
  (first_token + ({{ query }}) / {{ tiling.heads }} <= last_token
   && first_head + ({{ query }}) % {{ tiling.heads }} < {{ geometry.heads }})
{%- endmacro %}

{# The number of a query's row in `out`. #}
{% macro output_row(geometry, tiling, query) -%}
  ((b * SEQUENCE + {{ token_of(tiling, query) }}) * {{ geometry.heads }} + {{ head_of(geometry, tiling, query) }})
{%- endmacro %}

{# Sets `scale` to what turns a query's weighted values into its output, from its maximum and its weights' sum. #}
{% macro output_scale(has_sink, max_score, weight_sum, head) %}
{% if has_sink %}
    let greatest = max({{ max_score }}, sink({{ head }}));
    let kept = exp({{ max_score }} - greatest);
    let denominator = {{ weight_sum }} * kept + exp(sink({{ head }}) - greatest);
{% else %}
    let kept = 1.0f;
    let denominator = {{ weight_sum }};
{% endif %}
    let scale = select(0.0f, kept / denominator, denominator > 0.0f);
{% endmacro %}
