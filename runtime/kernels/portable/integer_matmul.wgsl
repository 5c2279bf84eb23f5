// put(batch * M + row, column, sum over k of (a - left_zero(batch, row)) * (b - right_zero(batch, column))), where
// left(batch, row, word) holds four a and right(batch, column, word) four b, as unsigned bytes that are 0 past K.
// A run of invocations shares a patch of results, and each takes every so many words. Sums wrap in 32 bits.
  {{ shared("partials", "u32", threads * patch_size) }}
  let high = (M + {{ height - 1 }}) / {{ height }};
  let wide = (N + {{ patches_per_group * width - 1 }}) / {{ patches_per_group * width }};
  let batch = group / (high * wide);
  let first_row = group % high * {{ height }};
  let first_column = (group / high % wide * {{ patches_per_group }} + thread / {{ lanes }}) * {{ width }};
  let lane = thread % {{ lanes }};
  // Rows and columns past the end repeat the last.
{% for i in range(height) %}
  let row{{ i }} = min(first_row + {{ i }}, M - 1);
  var left_sum{{ i }} = 0u;
{% endfor %}
{% for j in range(width) %}
  let column{{ j }} = min(first_column + {{ j }}, N - 1);
  var right_sum{{ j }} = 0u;
{% for i in range(height) %}
  var sum{{ i }}_{{ j }} = 0u;
{% endfor %}
{% endfor %}

  for (var word = lane; word < (K + 3) / 4; word += {{ lanes }}) {
{% for i in range(height) %}
    let a{{ i }} = u32(left(batch, row{{ i }}, word));
    left_sum{{ i }} += dot4U8Packed(a{{ i }}, 0x01010101u);
{% endfor %}
{% for j in range(width) %}
    let b{{ j }} = u32(right(batch, column{{ j }}, word));
    right_sum{{ j }} += dot4U8Packed(b{{ j }}, 0x01010101u);
{% for i in range(height) %}
    sum{{ i }}_{{ j }} += dot4U8Packed(a{{ i }}, b{{ j }});
{% endfor %}
{% endfor %}
  }

  // The zero points are taken out of each invocation's share. Their own product counts once, in the first.
  let count = u32(select(0, K, lane == 0));
{% for i in range(height) %}
  let a_zero{{ i }} = u32(left_zero(batch, row{{ i }}));
{% endfor %}
{% for j in range(width) %}
  let b_zero{{ j }} = u32(right_zero(batch, column{{ j }}));
{% for i in range(height) %}
  partials[{{ (i * width + j) * threads }} + thread] =
    sum{{ i }}_{{ j }} - a_zero{{ i }} * right_sum{{ j }} - b_zero{{ j }} * (left_sum{{ i }} - count * a_zero{{ i }});
{% endfor %}
{% endfor %}
  workgroupBarrier();

  for (var place = lane; place < {{ patch_size }}; place += {{ lanes }}) {
    var total = 0u;
    for (var other = 0; other < {{ lanes }}; other++) {
      total += partials[place * {{ threads }} + thread - lane + (lane + other) % {{ lanes }}];
    }
    let row = first_row + place / {{ width }};
    let column = first_column + place % {{ width }};
    if (row < M && column < N) { put(batch * M + row, column, integer(i32(total))); }
  }
