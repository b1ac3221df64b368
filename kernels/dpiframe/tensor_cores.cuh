// The tensor cores' instructions that every GPU from compute capability 8.0 has. The tests replace this file.
//
// Each adds a 16 x 8 tile of products to `sums`. Thread 4 * g + t of the warp holds the sums [g, 2t], [g, 2t + 1],
// [g + 8, 2t] and [g + 8, 2t + 1].

// Over 8 inputs, of which it reads the top 19 bits. `left` is [g, t], [g + 8, t], [g, t + 4] and [g + 8, t + 4], and
// `right` is the inputs t and t + 4 of column g.
DEVICE void multiply_tf32(float (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

// Over 16 inputs. The operands lie as above, with a pair of neighbouring halves for each number.
DEVICE void multiply_halves(float (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

// To 2 units in the last place. A result below float's normal range is 0.
DEVICE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
