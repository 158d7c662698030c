//! The parsers with which a runtime's server finds tool calls and reasoning in a model's text.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Parsers, by the names that the runtime's server gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Parsers {
    /// The parser for tool calls, such as hermes. The word none turns it off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<String>,
    /// The parser for reasoning, such as qwen3. The word none turns it off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
}

impl Parsers {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The parsers for one family of models.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ParserRule {
    /// The rule applies if the `model_type` in the model's config.json is one of these. Default: any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub model_types: Vec<String>,
    /// The rule applies if the model's chat template contains this text. Default: any template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template_contains: Option<String>,
    #[serde(flatten)]
    pub parsers: Parsers,
}
