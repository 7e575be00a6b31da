// The source and the target of a write, where a dispatch can bind only one buffer of each.

@group(1) @binding(0) var<storage, read> source: array<u32>;
@group(1) @binding(1) var<storage, read_write> pages: array<u32>;

fn source_word(slab: u32, index: u32) -> u32 {
    return source[index];
}

fn set_page_word(slab: u32, index: u32, word: u32) {
    pages[index] = word;
}
