// Index scores: the sum over heads of weight(b, s, h) * relu(query(b, s, h, :) . key(b, t, :)), in float32.
// A workgroup owns 64 keys and as many queries as have 64 heads together, or one query, whose heads it takes 64 at a
// time. An invocation has four keys and four heads. Channels are staged 16 at a time, as [channel, key or head].
  {{ shared("staged_keys", "f32", 16 * 65) }}
  {{ shared("staged_heads", "f32", 16 * 65) }}
  let key_tiles = (WIDTH + 63) / 64;
  let query_tiles = (SEQUENCE + {{ tile_queries - 1 }}) / {{ tile_queries }};
  let first_key = group % key_tiles * 64;
  let first_query = group / key_tiles % query_tiles * {{ tile_queries }};
  let b = group / key_tiles / query_tiles;
  let queries = min(SEQUENCE - first_query, {{ tile_queries }});
  var most_needed = 0;
  for (var i = 0; i < queries; i++) { most_needed = max(most_needed, needed(b, first_query + i)); }
  if (first_key >= as_uniform(thread, most_needed)) { return; }

  let lane = thread % 16;
  let quad = thread / 16;
  let own_query = first_query + min(4 * quad / {{ tile_heads }}, queries - 1);
{% for i in range(4) %}
  var total{{ i }} = 0.0f;
{% endfor %}
  for (var first_head = 0; first_head < {{ heads }}; first_head += {{ tile_heads }}) {
{% for j in range(4) %}
    var products{{ j }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
    products{{ j }} = vec4f(0.0f, 0.0f, 0.0f, 0.0f);
{% endfor %}
    for (var first_channel = 0; first_channel < {{ head_size }}; first_channel += 16) {
      let channel = min(first_channel + lane, {{ head_size - 1 }});
      let is_channel = first_channel + lane < {{ head_size }};
{% for i in range(4) %}
      {
        let place = quad + {{ 16 * i }};
        let s = first_query + min(place / {{ tile_heads }}, queries - 1);
        let h = min(first_head + place % {{ tile_heads }}, {{ heads - 1 }});
        staged_keys[lane * 65 + place] = select(0.0f, key(b, min(first_key + place, WIDTH - 1), channel), is_channel);
        staged_heads[lane * 65 + place] = select(0.0f, query(b, s, h, channel), is_channel);
      }
{% endfor %}
      workgroupBarrier();
      for (var d = 0; d < 16; d++) {
        let at = d * 65 + lane;
        let four_keys = vec4f(staged_keys[at], staged_keys[at + 16], staged_keys[at + 32], staged_keys[at + 48]);
{% for j in range(4) %}
        products{{ j }} += staged_heads[d * 65 + 4 * quad + {{ j }}] * four_keys;
{% endfor %}
      }
      workgroupBarrier();
    }
{% for j in range(4) %}
    {
      let h = first_head + 4 * quad % {{ tile_heads }} + {{ j }};
      if (h < {{ heads }}) {
        let w = weight(b, own_query, h);
{% for component in "xyzw" %}
        total{{ loop.index0 }} += w * max(products{{ j }}.{{ component }}, 0.0f);
{% endfor %}
      }
    }
{% endfor %}
  }

  // Add up the invocations that have heads of the same query.
{% for i in range(4) %}
  staged_keys[quad * 65 + lane + {{ 16 * i }}] = total{{ i }};
{% endfor %}
  workgroupBarrier();
  let t = first_key + thread % 64;
  for (var i = thread / 64; i < queries && t < WIDTH; i += 4) {
    var score = staged_keys[i * {{ tile_heads // 4 * 65 }} + thread % 64];
{% for other in range(1, tile_heads // 4) %}
    score += staged_keys[i * {{ tile_heads // 4 * 65 }} + {{ other * 65 }} + thread % 64];
{% endfor %}
    scores[(b * SEQUENCE + first_query + i) * {{ pitch }} + t] = score;
  }
