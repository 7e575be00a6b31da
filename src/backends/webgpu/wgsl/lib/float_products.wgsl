// The product that attention is made of where keys or values are floats.

// Column c of the sum gets rows * columns[c].
fn add_outer_product(sums: ptr<function, mat4x4f>, rows: vec4u, columns: vec4f) {
    let left = bitcast<vec4f>(rows);
    *sums += mat4x4(left * columns.x, left * columns.y, left * columns.z, left * columns.w);
}
