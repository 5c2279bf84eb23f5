{# What the kernels that select by radix have in common. #}

{# A float as an unsigned key that sorts as TopK's order does. Both zeros get one key, and so do all NaNs. #}
{% macro float_key(name, x, flip="") %}
      let bits = select(select(to_bits({{ x }}), 0u, to_bits({{ x }}) == 0x80000000u), 0x7fc00000u, is_nan({{ x }}));
      let {{ name }} = {{ flip }}select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
{% endmacro %}

{# After a pass has counted one byte of the keys in `counts`: adds to `threshold` the digit in which the `remaining`-th
   key lies, and takes those above it off `remaining`. It needs a workgroup array `sums` of 16. #}
{% macro take_digit(threshold) %}
    workgroupBarrier();
    if (thread < 16) {
      sums[thread] = atomicLoad(&counts[thread * 16 + 0])
{% for i in range(1, 16) %}
        + atomicLoad(&counts[thread * 16 + {{ i }}])
{% endfor %}
      ;
    }
    workgroupBarrier();
    var digit = 255;
    for (; sums[digit / 16] < remaining; digit -= 16) {
      remaining -= sums[digit / 16];
    }
    for (; atomicLoad(&counts[digit]) < remaining; digit--) {
      remaining -= atomicLoad(&counts[digit]);
    }
    {{ threshold }} |= u32(digit) << u32(shift);
    undecided = as_uniform(thread, i32(atomicLoad(&counts[digit]) > remaining)) != 0;
    workgroupBarrier();
{% endmacro %}
