// The values of an f32, f16 or bf16 page. A vec4 of the page holds four dimensions of one token, or of two.

// Unused slots hold zeros or old values, in the caller's pools too, so a weight of zero hides them.
const VALUES_ARE_FINITE = true;
// The quads whose loads are in flight together.
const VALUE_QUADS = 4u;

// Column i is the column's four dimensions of the quad's token i.
fn value_tokens(page: Page, quad: u32, column: u32) -> mat4x4f {
    let at = page.at + column + 4u * quad / elements_per_word(VALUE_DTYPE) * VALUE_COLUMNS;
    let a = value_piece(page.slab, at);
    let b = value_piece(page.slab, at + VALUE_COLUMNS);
    if VALUE_DTYPE == F32 {
        return mat4x4(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(value_piece(page.slab, at + 2u * VALUE_COLUMNS)),
                      bitcast<vec4f>(value_piece(page.slab, at + 3u * VALUE_COLUMNS)));
    }
    return mat4x4(unpack_four(VALUE_DTYPE, a.xy), unpack_four(VALUE_DTYPE, a.zw), unpack_four(VALUE_DTYPE, b.xy),
                  unpack_four(VALUE_DTYPE, b.zw));
}
