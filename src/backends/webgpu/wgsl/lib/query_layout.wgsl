// The record of queries that `attend` reads, for a block of four rows of one KV head. Each vec4 holds one
// number of the four rows. Queries are scaled so that scores are in base 2.
//
//   KEY_DIM        the queries, times any scale of the keys
//   1              what a bias of the keys adds to every score
// and only for quantized keys:
//   KEY_DIM        the queries after the first rotation, in the order in which threads meet a page's mean
//   for each stage:
//     2 a slice    `Digits`, with zeros up to a whole group of eight slices
//     2            their step, and their sum

const QUERY_OFFSET = KEY_DIM;
const QUERY_SLICES = (KEY_DIM + 31u) / 32u * 8u;

fn rotated_query_at(j: u32) -> u32 {
    return KEY_DIM + 1u + j % 8u * (KEY_DIM / 8u) + j / 8u;
}

fn query_digits_at(stage: u32, slice: u32) -> u32 {
    return 2u * KEY_DIM + 1u + stage * (2u * QUERY_SLICES + 2u) + 2u * slice;
}

fn query_step_at(stage: u32) -> u32 {
    return query_digits_at(stage, QUERY_SLICES);
}
