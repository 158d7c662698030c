//! A model as a worker holds it: its files, what is blended in, and the precision of its weights.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_QUANTIZATION_BYTES;
use crate::model::HUB_SCHEME;
use crate::text::serde_as_string;
use crate::{Blend, ModelKey, ModelUri};

/// The name of a format for weights, such as `Q8_0`. The runtime decides what it means. Case is
/// ignored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Quantization(String);

/// Why a string is not a [`Quantization`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "write the quantization as 1 to {MAX_QUANTIZATION_BYTES} letters, digits, '_' and '-', \
     such as Q8_0, or leave it out to run the model as it is stored"
)]
pub struct QuantizationError;

impl Quantization {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Quantization {
    type Err = QuantizationError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
        ((1..=MAX_QUANTIZATION_BYTES).contains(&name.len()) && name.bytes().all(is_plain))
            .then(|| Self(name.to_owned()))
            .ok_or(QuantizationError)
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_string!(Quantization);

/// Two variants of one URI are two models in memory, and one download. An adapter is no part of a
/// variant, since it runs on whichever copy is there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub uri: ModelUri,
    /// If absent, the weights are run as they are stored.
    pub quantization: Option<Quantization>,
    pub blend: Option<Blend>,
    /// Memory use and speed depend on the engine, so each runtime's copy counts as a different
    /// model.
    pub runtime: Option<String>,
}

impl Variant {
    pub fn key(&self) -> ModelKey {
        let (quantization, blend) = (self.quantization.as_ref(), self.blend.as_ref());
        (self.uri.key()).for_variant(quantization, blend, self.runtime.as_deref())
    }

    /// Variants of one lineage differ only in revision or blend, so one can overwrite another.
    /// A runtime's server takes no new weights.
    pub fn lineage(&self) -> ModelKey {
        match self.runtime {
            Some(_) => self.key(),
            None => (self.uri.lineage()).for_variant(self.quantization.as_ref(), None, None),
        }
    }

    /// The `model` of its output lines: `org/name`, or `org/name@v2:Q8_0`. It has all that tells one
    /// of a job's variants from another.
    pub fn name(&self) -> String {
        let whole = self.to_string();
        whole.strip_prefix(HUB_SCHEME).unwrap_or(&whole).to_owned()
    }
}

impl ModelKey {
    /// The key of a variant of the model that has this key.
    pub(crate) fn for_variant(
        self,
        quantization: Option<&Quantization>,
        blend: Option<&Blend>,
        runtime: Option<&str>,
    ) -> Self {
        let quantization = quantization.map(|name| name.as_str().to_ascii_uppercase());
        let blend = blend.map(|Blend { uri, alpha }| format!("+{alpha}*{}", uri.identity()));
        let runtime = runtime.map(|name| format!("@{name}"));
        let recipe: String = [quantization, blend, runtime]
            .into_iter()
            .flatten()
            .collect();
        if recipe.is_empty() {
            return self;
        }
        self.with_suffix(&recipe)
    }
}

impl From<ModelUri> for Variant {
    fn from(uri: ModelUri) -> Self {
        Self {
            uri,
            quantization: None,
            blend: None,
            runtime: None,
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.uri.to_string().trim_end_matches('/'))?;
        self.quantization.iter().try_for_each(|q| write!(f, ":{q}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variant(uri: &str, quantization: &str) -> Variant {
        Variant {
            uri: uri.parse().unwrap(),
            quantization: quantization.parse().ok(),
            blend: None,
            runtime: None,
        }
    }

    #[test]
    fn a_quantization_is_one_short_word() {
        assert!("Q4_K_M".parse::<Quantization>().is_ok());
        for name in ["", "Q8 0", "../x", "Q8_0\n", &"q".repeat(33)] {
            assert_eq!(name.parse::<Quantization>(), Err(QuantizationError));
        }
    }

    #[test]
    fn quantizations_of_one_uri_have_keys_of_their_own_and_the_same_files() {
        let [stored, eight, four] = ["", "Q8_0", "Q4_0"].map(|q| variant("hf://a/b", q).key());
        assert!(stored != eight && eight != four);
        assert_eq!(eight, variant("hf://a/b@main", "q8_0").key());
        assert!(eight.has_files_of(&stored) && eight.has_files_of(&four));
        assert!(!eight.has_files_of(&variant("hf://a/c", "Q8_0").key()));
    }

    fn blended(other: &str, alpha: &str) -> Variant {
        let blend = Some(Blend {
            uri: other.parse().unwrap(),
            alpha: alpha.parse().unwrap(),
        });
        Variant {
            blend,
            ..variant("hf://a/b", "")
        }
    }

    #[test]
    fn a_blend_is_a_model_of_its_own() {
        let key = blended("hf://a/c", "0.5").key();
        assert_eq!(key, blended("hf://a/c@main", "0.50").key());
        assert_ne!(key, blended("hf://a/c", "0.25").key());
        assert_ne!(key, blended("hf://a/c@v2", "0.5").key());
        assert_ne!(key, variant("hf://a/b", "").key());
    }

    #[test]
    fn revisions_and_blends_of_one_repository_and_format_are_of_one_lineage() {
        let lineage = variant("hf://a/b", "").lineage();
        assert_eq!(lineage, variant("hf://a/b@v2", "").lineage());
        assert_eq!(lineage, blended("hf://a/c", "0.5").lineage());
        assert_ne!(lineage, variant("hf://a/b", "Q8_0").lineage());
        assert_ne!(lineage, variant("hf://c/b", "").lineage());
    }

    #[test]
    fn the_longest_key_fits_a_device_id() {
        let key = variant(&format!("hf://a/{}", "n".repeat(96)), &"q".repeat(32)).key();
        assert!(format!("gpu999-{key}").len() <= 63);
    }

    #[test]
    fn a_name_tells_revisions_and_quantizations_apart() {
        assert_eq!(variant("hf://a/b", "").name(), "a/b");
        assert_eq!(variant("hf://a/b@v2", "Q8_0").name(), "a/b@v2:Q8_0");
        assert_eq!(variant("pvc://c/m/", "Q4_0").name(), "pvc://c/m:Q4_0");
    }
}
