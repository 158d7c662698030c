//! A weighted average of two models.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ModelUri;

/// A weighted average: (1 - alpha) times the model's weights, plus alpha times the other model's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Blend {
    /// The other model.
    pub uri: ModelUri,
    /// The other model's weight in the average, from 0 to 1.
    pub alpha: Alpha,
}

/// A share from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "f64", into = "f64")]
pub struct Alpha(f64);

/// Why a number is not an [`Alpha`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("set the blend's alpha between 0, for the model alone, and 1, for the other alone")]
pub struct AlphaError;

impl Alpha {
    pub fn get(self) -> f64 {
        self.0
    }
}

// It is never NaN or -0, so equal values have equal bits.
impl Eq for Alpha {}

impl Hash for Alpha {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl TryFrom<f64> for Alpha {
    type Error = AlphaError;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        let is_share = (0.0..=1.0).contains(&share);
        is_share.then_some(Self(share.abs())).ok_or(AlphaError)
    }
}

impl From<Alpha> for f64 {
    fn from(alpha: Alpha) -> Self {
        alpha.0
    }
}

impl FromStr for Alpha {
    type Err = AlphaError;

    fn from_str(share: &str) -> Result<Self, Self::Err> {
        share.parse::<f64>().map_err(|_| AlphaError)?.try_into()
    }
}

impl fmt::Display for Alpha {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alpha_is_a_share_with_one_spelling() {
        for (written, printed) in [("0.250", "0.25"), ("-0", "0"), ("1e0", "1")] {
            assert_eq!(written.parse::<Alpha>().unwrap().to_string(), printed);
        }
        for written in ["", "25%", "-0.1", "1.01", "NaN", "inf"] {
            assert_eq!(written.parse::<Alpha>(), Err(AlphaError), "{written}");
        }
    }
}
