// Where a tile has just one split, `attend` writes the output itself.

const OUTPUT_BINDING = 4u;

fn earlier_result(item: Item, row: u32) -> mat2x4f {
    return mat2x4(vec4(LOWEST), vec4f());
}

fn write_result(item: Item, row: u32, column: u32, top: f32, total: f32, values: vec4f, earlier_gain: f32) {
    write_output(item.tile, item.head, row, column, RowSum(top, total, values));
}
