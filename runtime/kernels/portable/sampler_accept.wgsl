// Keeps the drafted tokens as far as each is the token that the row before it has drawn. `drawn` has one for each of
// ROWS, and the request gains those up to the first that differs, that one included. One invocation owns the request.
{% import "portable/sampler_macros.wgsl" as sampler %}
  if (thread != 0) { return; }
{{ sampler.load_settings(setting_words) }}
  var kept = 1;
  while (kept < ROWS && drawn[kept - 1] == drafted(kept)) { kept++; }
  for (var row = 0; row < kept; row++) {
    if (penalised != 0 && drawn[row] >= 0) { counts[drawn[row]] += 2; }
  }
  result[{{ reported.kept }}] = kept;
  store_kept(integer(kept));
