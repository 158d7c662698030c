//! The inner loop of every product: a few rows of `f32` times a panel of weights.
//!
//! Each sum adds its terms in order, whatever the tile's height. So on the CPU an answer does not
//! depend, by so much as a bit, on the batch that it ran in or on the number of threads.

use bytemuck::Pod;

use super::simd::Simd;

/// How a panel's values are stored.
pub(super) trait Format {
    type Item: Pod + Sync;
    /// One step of a panel: `2 × LANES` columns.
    fn load<S: Simd>(simd: S, from: &[Self::Item]) -> [S::Vector; 2];
}

/// The two vectors' lanes alternate, so that a shift and a mask unpack them.
pub(super) struct Bf16;
pub(super) struct F16;
pub(super) struct F32;

impl Format for Bf16 {
    type Item = u16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[u16]) -> [S::Vector; 2] {
        simd.load_bf16_pairs(from)
    }
}

impl Format for F16 {
    type Item = u16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[u16]) -> [S::Vector; 2] {
        [simd.load_f16(from), simd.load_f16(&from[S::LANES..])]
    }
}

impl Format for F32 {
    type Item = f32;

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f32]) -> [S::Vector; 2] {
        [simd.load(from), simd.load(&from[S::LANES..])]
    }
}

/// Items that start every `stride` items of a slice.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a, T> {
    pub items: &'a [T],
    pub stride: usize,
}

/// Memory to fetch during a product, at `step_bytes` for each step of depth.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const u8,
    pub step_bytes: usize,
}

/// Running sums for `ROWS` rows and one panel.
pub(super) type Sums<S, const ROWS: usize> = [[<S as Simd>::Vector; 2]; ROWS];

#[inline(always)]
pub(super) fn zeros<S: Simd, const ROWS: usize>(simd: S) -> Sums<S, ROWS> {
    [[simd.splat(0.0); 2]; ROWS]
}

/// `sums[row] += Σ x[row][step] × panel[step]`, over `depth` steps.
#[inline(always)]
pub(super) fn accumulate<S: Simd, F: Format, const ROWS: usize>(
    simd: S,
    mut sums: Sums<S, ROWS>,
    x: Strided<f32>,
    panel: Strided<F::Item>,
    depth: usize,
    ahead: Option<Ahead>,
) -> Sums<S, ROWS> {
    let width = 2 * S::LANES;
    assert!(depth > 0 && (ROWS - 1) * x.stride + depth <= x.items.len());
    assert!((depth - 1) * panel.stride + width <= panel.items.len());
    let mut fetch = ahead.map(|ahead| ahead.start);
    macro_rules! add_step {
        ($step:expr) => {
            let step = $step;
            if let (Some(address), Some(ahead)) = (&mut fetch, ahead) {
                simd.prefetch(*address);
                *address = address.wrapping_add(ahead.step_bytes);
            }
            let start = step * panel.stride;
            // SAFETY: the second assertion covers the last step.
            let weights = F::load(simd, unsafe {
                panel.items.get_unchecked(start..start + width)
            });
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the first assertion covers the last step of the last row.
                let value = simd.splat(unsafe { *x.items.get_unchecked(row * x.stride + step) });
                sum[0] = simd.mul_add(value, weights[0], sum[0]);
                sum[1] = simd.mul_add(value, weights[1], sum[1]);
            }
        };
    }
    // Four steps at a time share the work of finding each row, which otherwise starves the multipliers.
    for four in 0..depth / 4 {
        add_step!(4 * four);
        add_step!(4 * four + 1);
        add_step!(4 * four + 2);
        add_step!(4 * four + 3);
    }
    for step in depth / 4 * 4..depth {
        add_step!(step);
    }
    sums
}

/// Work on a tile whose height is a compile-time constant.
pub(super) trait Tiled {
    fn tile<S: Simd, const ROWS: usize>(&mut self, simd: S, first_row: usize);
}

/// Covers `rows` with the tallest tiles that fit in registers.
#[inline(always)]
pub(super) fn cover<S: Simd>(simd: S, rows: std::ops::Range<usize>, work: &mut impl Tiled) {
    let mut row = rows.start;
    macro_rules! in_tiles_of {
        ($($height:literal)+) => {$(
            while const { $height <= S::TILE_ROWS } && rows.end - row >= $height {
                work.tile::<S, $height>(simd, row);
                row += $height;
            }
        )+};
    }
    in_tiles_of!(12 8 6 4 3 2 1);
}
