{# Wraps a kernel body for WebGPU: bindings, the op table's helpers, the generated functions, and the entry point. #}
{% if uses_f16 %}
enable f16;
{% endif %}
alias integer = {{ integer_type }};

{% for name, access, element_type in storage_buffers %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ access }}> {{ name }}: array<{{ element_type }}>;
{% endfor %}
{% for name, type, count in shared_arrays %}
var<workgroup> {{ name }}: array<{{ type }}, {{ count }}>;
{% endfor %}
{% for name in lengths %}
var<private> {{ name }}: i32;
{% endfor %}

// Barriers may depend only on values that the standard can prove equal across a workgroup, which nothing that is read
// from writable memory is. All invocations call this with such a value, and get it back as one that is.
var<workgroup> uniform_value: i32;
fn as_uniform(thread: i32, value: i32) -> i32 {
  if (thread == 0) { uniform_value = value; }
  return workgroupUniformLoad(&uniform_value);
}

// wgpu fails to narrow a constant of 64 bits, so it must not see one.
fn literal(x: integer) -> integer { return x; }
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn to_bits(x: f32) -> u32 { return bitcast<u32>(x); }
fn is_nan(x: f32) -> bool { return (to_bits(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_infinite(x: f32) -> bool { return (to_bits(x) & 0x7fffffffu) == 0x7f800000u; }
fn floor_div(a: i32, b: i32) -> i32 {
  let q = a / b;
  return q - i32(q * b != a && ((a < 0) != (b < 0)));
}
fn floor_mod(a: integer, b: integer) -> integer {
  let r = a - b * (a / b);
  return select(r, r + b, r != 0 && min(r ^ b, 0) != 0);
}
// The built-in max and min may drop a NaN.
fn greater_of(a: f32, b: f32) -> f32 { return select(select(max(a, b), a, is_nan(a)), b, is_nan(b)); }
fn lesser_of(a: f32, b: f32) -> f32 { return select(select(min(a, b), a, is_nan(a)), b, is_nan(b)); }
// The magnitude of a finite float is its significand times 2^(exponent - 150).
fn exponent_of(x: f32) -> u32 { return max((to_bits(x) >> 23u) & 0xffu, 1u); }
fn significand_of(x: f32) -> u32 { return (to_bits(x) & 0x7fffffffu) - ((exponent_of(x) - 1u) << 23u); }
// The built-in % rounds the quotient. This is exact: a long division of the significands, 8 bits at a time.
fn fmod(a: f32, b: f32) -> f32 {
  let divisor = significand_of(b);
  if (exponent_of(a) == 255u || is_nan(b) || divisor == 0u) { return from_bits(0x7fc00000u); }
  if ((to_bits(a) & 0x7fffffffu) < (to_bits(b) & 0x7fffffffu)) { return a; }
  var rest = significand_of(a) % divisor;
  for (var gap = exponent_of(a) - exponent_of(b); gap > 0u; gap -= min(gap, 8u)) {
    rest = (rest << min(gap, 8u)) % divisor;
  }
  let shift = min(countLeadingZeros(rest) - 8u, exponent_of(b) - 1u);
  let magnitude = select((rest << shift) + ((exponent_of(b) - 1u - shift) << 23u), 0u, rest == 0u);
  return from_bits(magnitude | (to_bits(a) & 0x80000000u));
}
fn round_even(x: f32) -> f32 { return round(x); }
fn round_to_i32(x: integer) -> integer { return integer(i32(x)); }
fn round_mantissa(x: f32, dropped: u32) -> f32 {
  let bits = to_bits(x);
  let raised = bits + (1u << (dropped - 1u)) - 1u + ((bits >> dropped) & 1u);
  return select(from_bits((raised >> dropped) << dropped), x, is_nan(x));
}
fn round_to_bf16(x: f32) -> f32 { return round_mantissa(x, 16u); }
fn round_to_f8(x: f32) -> f32 {
  return select(round_mantissa(clamp(x, -448.0, 448.0), 20u), round(x * 512.0) / 512.0, abs(x) < 0.015625);
}
fn round_to_f16(x: f32) -> f32 {
  let normal = select(round_mantissa(x, 13u), round(x * 16777216.0) / 16777216.0, abs(x) < 6.103515625e-5);
  return select(normal, from_bits((to_bits(x) & 0x80000000u) | 0x7f800000u), abs(x) >= 65520.0);
}
fn sigmoid(x: f32) -> f32 {
  let e = exp(-abs(x));
  return select(e, 1.0, x >= 0.0) / (1.0 + e);
}
fn softplus(x: f32) -> f32 {
  let e = exp(-abs(x));
  return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e / 3.0)), e < 0.01);
}
// The built-in tanh overflows on some drivers, and loses the small arguments that a softcap gives it.
fn hyperbolic(x: f32) -> f32 {
  let e = exp(-2.0 * abs(x));
  let s = x * x;
  return select(
    sign(x) * (1.0 - e) / (1.0 + e),
    x * (1.0 + s * (-0.33333333 + s * (0.13333333 - s * 0.053968254))),
    s < 0.03);
}
// Abramowitz and Stegun 7.1.26, within 1.5e-7, and the Taylor series near zero.
fn erf(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let s = x * x;
  return select(
    sign(x) * (1.0 - tail * exp(-s)),
    1.1283792 * x * (1.0 + s * (-0.33333333 + s * (0.1 - s / 42.0))),
    s < 0.04);
}
// As C's pow. The built-in one takes only a finite base above zero.
fn power(x: f32, y: f32) -> f32 {
  if (y == 0.0 && !is_nan(y)) { return 1.0; }
  if (to_bits(x) == 0x3f800000u) { return 1.0; }
  let is_whole = is_infinite(y) || trunc(y) == y;
  if (is_nan(x) || is_nan(y) || (x < 0.0 && !is_infinite(x) && !is_whole)) { return from_bits(0x7fc00000u); }
  var size = pow(abs(x), y);
  if (x == 0.0 || is_infinite(x) || is_infinite(y)) {
    size = from_bits(select(0u, 0x7f800000u, (abs(x) > 1.0) == (y > 0.0)));
  }
  if (abs(x) == 1.0) { size = 1.0; }
  let is_odd = is_whole && abs(y) < 16777216.0 && (i32(y) & 1) == 1;
  return from_bits(to_bits(size) | select(0u, to_bits(x) & 0x80000000u, is_odd));
}
// A large angle less its whole turns, in fixed point. Only 64 bits of 1 / 2 pi matter: earlier ones give whole turns.
fn far_within_one_turn(x: f32) -> f32 {
  if (exponent_of(x) == 255u) { return from_bits(0x7fc00000u); }
  var bits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
  let word = (exponent_of(x) - 118u) / 32u;
  let shift = (exponent_of(x) - 118u) % 32u;
  let high = (bits[word] << shift) | ((bits[word + 1u] >> 1u) >> (31u - shift));
  let low = (bits[word + 1u] << shift) | ((bits[word + 2u] >> 1u) >> (31u - shift));
  let turn = significand_of(x) * high + u32(f32(significand_of(x)) * f32(low) / 4294967296.0);
  return sign(x) * f32(bitcast<i32>(turn)) * 1.4629181e-9;
}
// WGSL promises sin and cos only within pi of zero, and rotary angles reach the length of the context. The parts of
// 2 pi are short enough that their products with the count of turns are exact; min keeps a driver from adding them up.
fn within_one_turn(x: f32) -> f32 {
  if (exponent_of(x) > 144u) { return far_within_one_turn(x); }  // from 2^18 on
  let turns = round(x * 0.15915494);
  let coarse = min(x - turns * 6.28125, 1e30);
  let fine = min(coarse - turns * 0.001953125, 1e30);
  return fine + turns * 1.7817820414e-5;
}
fn sine(x: f32) -> f32 { return sin(within_one_turn(x)); }
fn cosine(x: f32) -> f32 { return cos(within_one_turn(x)); }

{% for function in functions %}
{{ function }}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(
  @builtin(workgroup_id) place: vec3u,
  @builtin(num_workgroups) grid: vec3u,
  @builtin(local_invocation_index) invocation: u32
) {
{% if stacked %}
  let launched = i32(place.y * grid.x + place.x);
{% else %}
  let group = i32(place.y * grid.x + place.x);
{% endif %}
  let thread = i32(invocation);
{# Functions read the private variables, which the standard takes to differ between invocations. Barriers may depend
   only on what is uniform, so the body reads constants of the same names. #}
{% for name, value in lengths.items() %}
  {{ name }} = {{ value }};
  let {{ name }} = {{ "as_uniform(thread, %s)" % name if name in writable_lengths else value }};
{% endfor %}
{% if stacked %}
  let group = launched / num_requests;
{% endif %}
{% for line in sizes %}
  {{ line }}
{% endfor %}
  if (group >= GROUPS) { return; }
{{ body }}
}
