// The sources and the targets of a write, through wgpu's binding arrays.

struct Slab {
    words: array<u32>,
}

@group(1) @binding(0) var<storage, read> sources: binding_array<Slab, SLABS>;
@group(1) @binding(1) var<storage, read_write> pages: binding_array<Slab, SLABS>;

fn source_word(slab: u32, index: u32) -> u32 {
    return sources[slab].words[index];
}

fn set_page_word(slab: u32, index: u32, word: u32) {
    pages[slab].words[index] = word;
}
