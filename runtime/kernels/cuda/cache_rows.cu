{# Where the decode kernel finds a row of the KV cache. `half` is "key" or "value". #}
{% macro cache_row(half, t, paged) -%}
  {% if paged -%}
    {{ half }}s + size_t({{ half }}_row(b, kv, {{ t }})) * D
  {%- else -%}
    {{ half }}_rows + {{ t }} * D
  {%- endif %}
{%- endmacro %}
