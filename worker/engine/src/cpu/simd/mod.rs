//! Vector instructions behind one trait, so that each kernel is written once.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

/// The widest panel of any instruction set. A panel is two vectors wide.
pub(super) const MAX_PANEL: usize = 32;

/// A value of an implementing type is proof that the processor has its instructions.
///
/// Everything that uses one must be `#[inline(always)]`, and no closure, so that it is compiled
/// inside [`InstructionSet::run`] with those instructions switched on.
pub(super) trait Simd: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// The most rows of a panel's sums that fit in registers.
    const TILE_ROWS: usize;

    fn splat(self, value: f32) -> Self::Vector;
    /// The first `LANES` values.
    fn load(self, from: &[f32]) -> Self::Vector;
    fn store(self, vector: Self::Vector, to: &mut [f32]);
    /// The first `LANES` values.
    fn load_f16(self, from: &[u16]) -> Self::Vector;
    /// The first `2 × LANES` values: those at even places, then those at odd places.
    fn load_bf16_pairs(self, from: &[u16]) -> [Self::Vector; 2];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a × b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Moves each lane's lowest bits into its exponent field.
    fn low_bits_to_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// Asks for a cache line. Any address is harmless.
    fn prefetch(self, _address: *const u8) {}

    /// `e^x` to about 1 part in 10^6, with `x` held to ±80.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        use std::f32::consts::{LN_2, LOG2_E};
        // Adding 1.5 × 2^23 rounds to an integer, held in the lowest bits; 127 is the exponent's bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        let x = self.min(self.splat(80.0), self.max(self.splat(-80.0), x));
        let rounded = self.mul_add(x, self.splat(LOG2_E), self.splat(ROUNDER));
        let rest = self.mul_add(
            self.add(rounded, self.splat(-ROUNDER)),
            self.splat(-LN_2),
            x,
        );
        let mut series = self.splat(1.0 / 720.0);
        for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(term));
        }
        self.mul(series, self.low_bits_to_exponent(rounded))
    }
}

/// An operation cut into numbered tasks.
pub(super) trait Kernel: Sync {
    fn run<S: Simd>(&self, simd: S, task: usize);
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable,
}

impl InstructionSet {
    /// Those that this processor has, widest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ]
        .into_iter()
        .flatten()
    }

    pub(crate) fn widest() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    pub(crate) fn name(self) -> &'static str {
        self.describe().0
    }

    pub(super) fn lanes(self) -> usize {
        self.describe().1
    }

    pub(super) fn tile_rows(self) -> usize {
        self.describe().2
    }

    fn describe(self) -> (&'static str, usize, usize) {
        fn of<S: Simd>(name: &'static str, _: S) -> (&'static str, usize, usize) {
            (name, S::LANES, S::TILE_ROWS)
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => of("AVX-512", simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => of("AVX2", simd),
            Self::Portable => of("portable", portable::Portable),
        }
    }

    pub(super) fn run(self, kernel: &impl Kernel, task: usize) {
        match self {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `simd` exists only if the processor has the instructions.
            Self::Avx512(simd) => unsafe { simd.run(kernel, task) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Self::Avx2(simd) => unsafe { simd.run(kernel, task) },
            Self::Portable => kernel.run(portable::Portable, task),
        }
    }
}

/// Implements a [`Simd`] method as one x86 intrinsic.
#[cfg(target_arch = "x86_64")]
macro_rules! lanewise {
    ($($method:ident($($argument:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $method(self, $($argument: Self::Vector),+) -> Self::Vector {
            // SAFETY: `self` is proof that the processor has the instruction.
            unsafe { $intrinsic($($argument),+) }
        }
    )+};
}
#[cfg(target_arch = "x86_64")]
use lanewise;
