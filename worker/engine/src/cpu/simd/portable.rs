//! Plain arrays, which the compiler maps to whatever vectors the target always has.

use std::array::from_fn;

use super::Simd;

#[derive(Debug, Clone, Copy)]
pub(super) struct Portable;

type Vector = [f32; 4];

impl Simd for Portable {
    type Vector = Vector;
    const LANES: usize = 4;
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; 4]
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Vector {
        from_fn(|lane| from[lane])
    }

    #[inline(always)]
    fn store(self, vector: Vector, to: &mut [f32]) {
        to[..4].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn load_f16(self, from: &[u16]) -> Vector {
        from_fn(|lane| half::f16::from_bits(from[lane]).to_f32())
    }

    #[inline(always)]
    fn load_bf16_pairs(self, from: &[u16]) -> [Vector; 2] {
        from_fn(|odd| from_fn(|lane| f32::from_bits(u32::from(from[2 * lane + odd]) << 16)))
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] / b[lane])
    }

    #[inline(always)]
    fn max(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane].max(b[lane]))
    }

    #[inline(always)]
    fn min(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane].min(b[lane]))
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        // Elsewhere a fused multiply-add may be a slow library call.
        if cfg!(target_arch = "aarch64") {
            from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
        } else {
            self.add(self.mul(a, b), c)
        }
    }

    #[inline(always)]
    fn low_bits_to_exponent(self, vector: Vector) -> Vector {
        vector.map(|value| f32::from_bits(value.to_bits() << 23))
    }
}
