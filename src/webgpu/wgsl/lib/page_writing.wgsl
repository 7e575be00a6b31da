// What `store` and `encode` share: their jobs, their source, and the order of an exact page.

struct Params {
    // A job is (target head 0 in words, first slot, tokens, source in elements).
    jobs: u32,
    heads: u32,
    // The bits of the largest magnitude that the format takes.
    range: u32,
    flips: u32,
    hartley: u32,
}

@group(0) @binding(2) var<storage, read> source: array<u32>;
@group(0) @binding(3) var<storage, read_write> pages: array<u32>;
@group(0) @binding(4) var<storage, read_write> fault_flag: atomic<u32>;

// In elements. Either way, one 16-byte load gives a thread a piece of its four columns: a word of each of four
// tokens' keys, or four dimensions of as many values as a word has elements.
fn exact_index(token: u32, j: u32) -> u32 {
    let n = elements_per_word(DTYPE);
    if IS_KEYS {
        return (j / n * PAGE_TOKENS + token) * n + j % n;
    }
    return (token / n * DIM + j / 4u * 4u) * n + token % n * 4u + j % 4u;
}

// The source is exact pages, or a row-major [tokens, heads, DIM] tensor.
fn source_element(job: vec4u, head: u32, token: u32, j: u32) -> f32 {
    var index = job.w + (token * params.heads + head) * DIM + j;
    if SOURCE_IS_PAGES {
        index = job.w + head * PAGE_TOKENS * DIM + exact_index(token, j);
    }
    let x = unpack_element(SOURCE_DTYPE, source[index / elements_per_word(SOURCE_DTYPE)], index);
    if (bitcast<u32>(x) & 0x7fffffffu) > params.range {
        atomicStore(&fault_flag, 1u);
        return 0.0;
    }
    if SOURCE_DTYPE == DTYPE {
        return x;
    }
    return round_to(DTYPE, x);
}
