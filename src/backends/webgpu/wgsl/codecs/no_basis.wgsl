// In the place of basis.wgsl, where neither side has a basis.

fn add_basis_scores(scores: ptr<function, mat4x4f>, page: Page, quad: u32, query: u32, part: Part, head: u32,
                    position: u32) {}

fn sum_basis_rows(share: ValueShare, column: u32) -> mat4x4f {
    return mat4x4f();
}
