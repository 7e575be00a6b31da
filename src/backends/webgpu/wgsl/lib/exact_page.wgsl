// The order of one head of one side of an exact page.

struct ExactPage {
    dtype: u32,
    is_keys: bool,
    dim: u32,
}

// In elements. Either way, one 16-byte load gives a thread a piece of its four columns: a word of each of four
// tokens' keys, or four dimensions of as many values as a word has elements.
fn exact_index(page: ExactPage, token: u32, j: u32) -> u32 {
    let n = elements_per_word(page.dtype);
    if page.is_keys {
        return (j / n * PAGE_TOKENS + token) * n + j % n;
    }
    return (token / n * page.dim + j / 4u * 4u) * n + token % n * 4u + j % 4u;
}
