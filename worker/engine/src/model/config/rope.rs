//! The rotary position embedding, and the ways that models stretch it to a longer context.

use std::f32::consts::TAU;

use warmset_inference::excerpt;

use super::family::Family;
use super::fields::Fields;
use crate::LoadError;

pub(super) const MAX_POSITIONS: usize = 1 << 24;

const TRAINED_LENGTH: &str = "original_max_position_embeddings";

/// Turns dimension `i` of a head with dimension `i + frequencies.len()`. Any further ones stay.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rope {
    /// Radians for each position.
    pub frequencies: Vec<f32>,
    /// What a sequence takes instead once it is longer than the model's short context.
    pub long_frequencies: Option<Vec<f32>>,
    /// What sines and cosines are multiplied by.
    pub magnitude: f32,
}

impl Rope {
    pub(crate) const USUAL_THETA: f32 = 10_000.0;

    pub(crate) fn new(theta: f32, rotated_dims: usize) -> Self {
        let frequency = |pair| theta.powf(2.0 * pair as f32 / rotated_dims as f32).recip();
        Self {
            frequencies: (0..rotated_dims / 2).map(frequency).collect(),
            long_frequencies: None,
            magnitude: 1.0,
        }
    }

    /// Divides each frequency by what `divisor` gives for its number and itself.
    pub(crate) fn slowed(mut self, divisor: impl Fn(usize, f32) -> f32) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            *frequency /= divisor(pair, *frequency);
        }
        self
    }

    /// Slows each frequency by `factor`, but for the share of it that `kept` gives.
    fn partly_slowed(self, factor: f32, kept: impl Fn(usize, f32) -> f32) -> Self {
        self.slowed(|pair, frequency| {
            let kept = kept(pair, frequency).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip()
        })
    }

    pub(crate) fn is_finite(&self) -> bool {
        let long = self.long_frequencies.iter().flatten();
        let mut values = self.frequencies.iter().chain(long).chain([&self.magnitude]);
        values.all(|value| value.is_finite())
    }
}

/// All that follows from one set of rotary settings.
pub(super) struct Rotation {
    pub rope: Rope,
    pub short_context: Option<usize>,
    pub max_positions: usize,
}

/// transformers 4 writes `rope_theta` and `rope_scaling` among the model's fields. 5 puts both in
/// `rope_parameters`, under the type of layer if the types differ.
struct Settings<'a> {
    family: Family,
    model: &'a Fields,
    rope: Fields,
    theta: f32,
}

impl Rotation {
    pub(super) fn read(
        family: Family,
        model: &Fields,
        layer_type: &str,
        head_dim: usize,
    ) -> Result<Self, LoadError> {
        let rope = (model.nested("rope_scaling")?).or(model.nested("rope_parameters")?);
        let rope = rope.unwrap_or_else(|| model.empty());
        let rope = rope.nested(layer_type)?.unwrap_or(rope);
        Settings::new(family, model, rope, "rope_theta")?.rotation(head_dim)
    }

    /// For Gemma's sliding layers, which `rope_scaling` leaves alone.
    pub(super) fn read_local(
        model: &Fields,
        layer_type: &str,
        head_dim: usize,
    ) -> Result<Self, LoadError> {
        let by_type = (model.nested("rope_parameters")?).unwrap_or_else(|| model.empty());
        let rope = (by_type.nested(layer_type)?).unwrap_or_else(|| model.empty());
        Settings::new(Family::Gemma3, model, rope, "rope_local_base_freq")?.rotation(head_dim)
    }
}

impl<'a> Settings<'a> {
    fn new(
        family: Family,
        model: &'a Fields,
        rope: Fields,
        old_theta_field: &str,
    ) -> Result<Self, LoadError> {
        let theta = (rope.positive("rope_theta")?).or(model.positive(old_theta_field)?);
        Ok(Self {
            family,
            model,
            rope,
            theta: theta.unwrap_or(Rope::USUAL_THETA),
        })
    }

    fn rotation(&self, head_dim: usize) -> Result<Rotation, LoadError> {
        let plain = Rope::new(self.theta, self.rotated_dims(head_dim)?);
        let mut max_positions = (self.model).size("max_position_embeddings", MAX_POSITIONS)?;
        let mut short_context = None;
        let kind: Option<String> = self.rope.get("rope_type")?.or(self.rope.get("type")?);
        let rope = match (kind.as_deref(), self.family) {
            (None | Some("default"), _) => plain,
            // Phi-3's first checkpoints had other names for it.
            (Some("longrope" | "su" | "yarn"), Family::Phi3) => {
                let trained = self.model.size(TRAINED_LENGTH, MAX_POSITIONS)?;
                short_context = Some(trained);
                self.longrope(&plain, trained, max_positions)?
            }
            (Some("linear"), _) => {
                let factor = self.rope.require_positive("factor")?;
                plain.slowed(|_, _| factor)
            }
            (Some("llama3"), _) => self.llama3(plain)?,
            (Some("yarn"), _) => {
                let factor = self.rope.require_positive("factor")?;
                let trained = self.trained_length_fields()?.size_or(
                    TRAINED_LENGTH,
                    max_positions,
                    MAX_POSITIONS,
                )?;
                // Qwen's users add YaRN to a config, and leave its length as it was.
                max_positions = stretched(trained, factor).max(max_positions);
                self.yarn(plain, factor, trained)?
            }
            (Some(other), _) => {
                let feature = format!("RoPE scaling of type {:?}", excerpt(other));
                return Err(self.model.unsupported(&feature));
            }
        };
        if !rope.is_finite() {
            return Err(self.model.corrupt("its RoPE settings give no number"));
        }
        Ok(Rotation {
            rope,
            short_context,
            max_positions,
        })
    }

    /// Where the original context length is read. As in transformers, a value among the model's
    /// own fields wins, unless each type of layer has its own settings.
    fn trained_length_fields(&self) -> Result<&Fields, LoadError> {
        let is_stated = self.model.positive(TRAINED_LENGTH)?.is_some();
        let wins = is_stated && self.family != Family::Gemma3;
        Ok(if wins { self.model } else { &self.rope })
    }

    fn rotated_dims(&self, head_dim: usize) -> Result<usize, LoadError> {
        const FIELD: &str = "partial_rotary_factor";
        let share: f64 = (self.rope.get(FIELD)?.or(self.model.get(FIELD)?)).unwrap_or(1.0);
        #[expect(clippy::cast_sign_loss, reason = "zero is refused below")]
        let dims = (head_dim as f64 * share) as usize;
        let is_partial = (2..head_dim).contains(&dims) && dims.is_multiple_of(2);
        if dims == head_dim || is_partial && self.family == Family::Phi3 {
            return Ok(dims);
        }
        Err(self.model.unsupported(&format!("a {FIELD} of {share}")))
    }

    /// Waves that turned few times in training are slowed; fast ones are kept.
    fn llama3(&self, plain: Rope) -> Result<Rope, LoadError> {
        let factor = self.rope.require_positive("factor")?;
        let low = self.rope.require_positive("low_freq_factor")?;
        let high = self.rope.require_positive("high_freq_factor")?;
        let trained = self
            .trained_length_fields()?
            .require_positive(TRAINED_LENGTH)?;
        Ok(plain.partly_slowed(factor, |_, frequency| {
            (trained * frequency / TAU - low) / (high - low)
        }))
    }

    /// Like [`Self::llama3`], but the ramp is straight in a wave's number, not in its turns.
    fn yarn(&self, plain: Rope, factor: f32, trained: usize) -> Result<Rope, LoadError> {
        self.rope.refuse_any(&["mscale", "mscale_all_dim"])?;
        let pairs = plain.frequencies.len() as f32;
        let pair_turning = |turns: f32| pairs * (trained as f32 / (turns * TAU)).log(self.theta);
        let mut first = pair_turning(self.rope.positive("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_turning(self.rope.positive("beta_slow")?.unwrap_or(1.0));
        if self.rope.get("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let kept = |pair, _| 1.0 - (pair as f32 - first) / (last - first).max(1e-3);
        let magnitude = self.rope.positive("attention_factor")?;
        Ok(Rope {
            magnitude: magnitude.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()),
            ..plain.partly_slowed(factor, kept)
        })
    }

    fn longrope(&self, plain: &Rope, trained: usize, most: usize) -> Result<Rope, LoadError> {
        let factor = (self.rope.positive("factor")?).unwrap_or(most as f32 / trained as f32);
        let usual_magnitude = (1.0 + factor.max(1.0).log(trained as f32)).sqrt();
        let magnitude = (self.rope.positive("attention_factor")?).unwrap_or(usual_magnitude);
        let slowed_by = |field| {
            let (divisors, pairs): (Vec<f32>, _) =
                (self.rope.require(field)?, plain.frequencies.len());
            if divisors.len() != pairs {
                let problem = format!("{field} has {} items, and needs {pairs}", divisors.len());
                return Err(self.model.corrupt(problem));
            }
            Ok(plain.clone().slowed(|pair, _| divisors[pair]).frequencies)
        };
        Ok(Rope {
            frequencies: slowed_by("short_factor")?,
            long_frequencies: Some(slowed_by("long_factor")?),
            magnitude,
        })
    }
}

#[expect(clippy::cast_sign_loss, reason = "the factor is above zero")]
fn stretched(length: usize, factor: f32) -> usize {
    ((length as f32 * factor) as usize).min(MAX_POSITIONS)
}
