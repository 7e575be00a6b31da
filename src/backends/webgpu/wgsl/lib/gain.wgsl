// `core::Gain::factor`, and for negative steps its inverse: 2^(steps / 2). `exp2` need not be this exact.
fn gain_of(steps: i32) -> f32 {
    return bitcast<f32>(bitcast<i32>(select(1.0f, sqrt(2.0f), (steps & 1) != 0)) + (steps >> 1u) * 0x800000);
}
