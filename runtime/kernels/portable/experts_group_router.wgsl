// MoEGroupRouter: calls put(token, expert, is_picked), by score(token, expert), which has the bias in it.
// A workgroup owns a token. An expert or a group is ranked by counting those that beat it, and the lower-numbered wins
// a tie. Scores are float32.
{% set experts = router.experts %}
{% set size = router.group_size %}
{% macro beats(array, other, own) -%}
  ({{ array }}[{{ other }}] > {{ array }}[{{ own }}]
       || ({{ array }}[{{ other }}] == {{ array }}[{{ own }}] && {{ other }} < {{ own }}))
{%- endmacro %}
  {{ shared("scores", "f32", experts) }}
  {{ shared("ranked", "f32", experts) }}
  {{ shared("totals", "f32", router.groups) }}
  {{ shared("kept", "i32", router.groups) }}
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let value = score(group, expert);
    scores[expert] = select(value, -3.4e38f, is_nan(value));
  }
  workgroupBarrier();
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let first = expert - expert % {{ size }};
    var rank = 0;
    for (var other = first; other < first + {{ size }}; other++) {
      rank += i32{{ beats("scores", "other", "expert") }};
    }
    ranked[first + rank] = scores[expert];
  }
  workgroupBarrier();
  for (var own = thread; own < {{ router.groups }}; own += {{ threads }}) {
    var total = 0.0f;
    for (var rank = 0; rank < {{ router.summed }}; rank++) { total += ranked[own * {{ size }} + rank]; }
    totals[own] = total;
  }
  workgroupBarrier();
  for (var own = thread; own < {{ router.groups }}; own += {{ threads }}) {
    var rank = 0;
    for (var other = 0; other < {{ router.groups }}; other++) {
      rank += i32{{ beats("totals", "other", "own") }};
    }
    kept[own] = i32(rank < {{ router.top_groups }});
  }
  workgroupBarrier();
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    var rank = 0;
    for (var other = 0; other < {{ experts }}; other++) {
      rank += kept[other / {{ size }}] * i32{{ beats("scores", "other", "expert") }};
    }
    put(group, expert, kept[expert / {{ size }}] == 1 && rank < {{ router.top_k }});
  }
