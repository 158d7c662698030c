//! The sampling settings that a converter copies from `generation_config.json`.

use super::GgufHeader;
use crate::{LoadError, Sampling};

impl GgufHeader {
    pub(crate) fn sampling(&self) -> Result<Sampling, LoadError> {
        Ok(Sampling {
            temperature: self.get("general.sampling.temp")?,
            top_p: self.get("general.sampling.top_p")?,
            // It may be negative.
            top_k: (self.get::<f32>("general.sampling.top_k")?).map(|count| count as i64),
            min_p: self.get("general.sampling.min_p")?,
            repetition_penalty: self.get("general.sampling.penalty_repeat")?,
            ..Sampling::default()
        })
    }
}
