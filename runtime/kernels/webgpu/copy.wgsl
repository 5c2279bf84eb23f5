// A plain copy, by which a profile learns the adapter's bandwidth. Its own copy command may be much slower.
@group(0) @binding(0) var<storage, read_write> copied: array<vec4u>;
@group(0) @binding(1) var<storage, read> original: array<vec4u>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) place: vec3u) {
  copied[place.x] = original[place.x];
}
