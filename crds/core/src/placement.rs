//! Where a job may run, and how the choice among those GPUs is made.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Placeholder;

/// Which GPUs a job may use, and how one of them is chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// The policy that chooses a GPU. Default: the chart's placement.defaultPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// Restricts the job to the GPUs with these names, such as node-a.0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    /// Restricts the job to nodes that have all of these labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The node taints that the job tolerates, written as for a pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// For the Custom policy, a CEL expression over gpu and job. The GPU with the highest value is
    /// chosen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expression: Option<String>,
    /// For a diffusion pipeline on an external runtime, where each component is kept.
    #[serde(default, skip_serializing_if = "Components::is_default")]
    pub components: Components,
}

/// Where each component of a diffusion pipeline is kept. Those on a GPU share the job's GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Components {
    /// Where the text encoder is kept: Cpu, Gpu or Auto. Default: Auto, which lets the runtime
    /// choose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text_encoder: Option<Side>,
    /// Where the transformer or `UNet` is kept: Cpu, Gpu or Auto. Default: Auto.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transformer: Option<Side>,
    /// Where the VAE is kept: Cpu, Gpu or Auto. Default: Auto.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vae: Option<Side>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Side {
    Auto,
    Cpu,
    Gpu,
}

impl Components {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The placeholder and its value for each component that the job places itself.
    pub fn chosen(self) -> impl Iterator<Item = (Placeholder, &'static str)> {
        let sides = [
            (Placeholder::TextEncoder, self.text_encoder),
            (Placeholder::Transformer, self.transformer),
            (Placeholder::Vae, self.vae),
        ];
        (sides.into_iter()).filter_map(|(placeholder, side)| match side? {
            Side::Auto => None,
            Side::Cpu => Some((placeholder, "cpu")),
            Side::Gpu => Some((placeholder, "gpu")),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Policy {
    #[default]
    Fastest,
    Residency,
    RoundRobin,
    LeastLoaded,
    MostMemoryFree,
    BestCompute,
    WeightedRandom,
    Custom,
}

impl Policy {
    pub const ALL: [Self; 8] = [
        Self::Fastest,
        Self::Residency,
        Self::RoundRobin,
        Self::LeastLoaded,
        Self::MostMemoryFree,
        Self::BestCompute,
        Self::WeightedRandom,
        Self::Custom,
    ];
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the policies are {}", Policy::ALL.map(|policy| policy.to_string()).join(", "))]
pub struct UnknownPolicy;

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        (Self::ALL.into_iter())
            .find(|policy| policy.to_string().eq_ignore_ascii_case(name))
            .ok_or(UnknownPolicy)
    }
}

/// A toleration for the node taints that it matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Toleration {
    /// The taint's key. If it is empty and the operator is Exists, every key matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// Equal compares the taint's value, and Exists accepts any value. Default: Equal.
    #[serde(default)]
    pub operator: TolerationOperator,
    /// The taint's value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// The taint's effect. If it is empty, every effect matches.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub effect: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum TolerationOperator {
    #[default]
    Equal,
    Exists,
}

impl Toleration {
    pub fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        (self.effect.is_empty() || self.effect == effect)
            && match self.operator {
                TolerationOperator::Equal => self.key == key && self.value == value,
                TolerationOperator::Exists => self.key.is_empty() || self.key == key,
            }
    }
}
