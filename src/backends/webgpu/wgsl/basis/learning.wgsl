// What the kernels of a `core::BasisCall` share. A quad is two pairs of dimensions.

struct Params {
    rotary: Rotary,
    heads: u32,
    dim: u32,
    dtype: u32,
    is_keys: u32,
    // For each page: (its position, the word where its first head's tail begins, 0, 0).
    pages: u32,
    page_count: u32,
    head_words: u32,
    basis_rows: u32,
    // The pages or the rows of this dispatch.
    first: u32,
    end: u32,
    mode: u32,
    // A table with a word for each token: its draw while seeds are chosen, and otherwise its own row.
    by_token: u32,
}

@group(0) @binding(2) var<storage, read> exact_pages: array<u32>;
// For each page and head: [quad][token] before RoPE, and then a `Match` for each token.
@group(0) @binding(3) var<storage, read_write> workspace: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> basis: array<vec2u>;
@group(0) @binding(5) var<storage, read_write> residuals: array<u32>;
@group(0) @binding(6) var<storage, read_write> cold_pages: array<u32>;

// (row, squared distance) of the nearest of the rows that no longer move, and of the nearest of all.
alias Match = vec4f;

fn quad_index(head: u32, token: u32, quad: u32) -> u32 {
    let page = token / PAGE_TOKENS * params.heads + head;
    return (page * (params.dim / 4u + 1u) + quad) * PAGE_TOKENS + token % PAGE_TOKENS;
}

fn match_index(head: u32, token: u32) -> u32 {
    return quad_index(head, token, params.dim / 4u);
}

fn basis_index(head: u32, row: u32, quad: u32) -> u32 {
    return (head * params.basis_rows + row) * (params.dim / 4u) + quad;
}

fn basis_quad(head: u32, row: u32, quad: u32) -> vec4f {
    return unpack_four(BF16, basis[basis_index(head, row, quad)]);
}

// Where the two elements of a pair lie among exact pages of `dtype`.
fn pair_indices(dtype: u32, head: u32, token: u32, pair: u32) -> vec2u {
    let j = pair_dimensions(params.rotary, pair);
    let page = ExactPage(dtype, params.is_keys != 0u, params.dim);
    let start = (token / PAGE_TOKENS * params.heads + head) * PAGE_TOKENS * params.dim;
    return start + vec2(exact_index(page, token % PAGE_TOKENS, j.x), exact_index(page, token % PAGE_TOKENS, j.y));
}

// Such a key is all NaN. It counts as zeros, and its residual is NaN.
fn is_bad_key(head: u32, token: u32) -> bool {
    // The first element of a key begins a word.
    let word = exact_pages[pair_indices(params.dtype, head, token, 0u).x / elements_per_word(params.dtype)];
    let exponent = select(select(0x7f80u, 0x7c00u, params.dtype == F16), 0x7f800000u, params.dtype == F32);
    return params.is_keys != 0u && (word & exponent) == exponent;
}

fn direction_of(token: u32, pair: u32) -> vec2f {
    let position = tables[params.pages + token / PAGE_TOKENS].x + token % PAGE_TOKENS;
    return direction_at(tables[params.rotary.table + pair], position);
}
