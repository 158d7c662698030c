//! `adapter_config.json`: each module's rank and scale.

use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};
use warmset_inference::excerpt;
use warmset_inference::files::{self, ADAPTER_CONFIG_FILE};

use super::targets::Targets;
use crate::LoadError;
use crate::model::config::within;

const MAX_RANK: usize = 256;
/// Tools that choose a rank for each module write a pattern for each: 882 for the deepest Llama.
const MAX_PATTERNS: usize = 4096;
/// What PEFT takes for a rank or an alpha that is left out.
const DEFAULT: f64 = 8.0;

/// Options that make an adapter more than a sum of low-rank products, and what each does.
const UNSUPPORTED: [(&str, &str); 11] = [
    ("use_dora", "rescales the base's weights (DoRA)"),
    ("use_qalora", "pools its inputs (QA-LoRA)"),
    ("use_bdlora", "has block-diagonal factors (BD-LoRA)"),
    ("kasa_config", "truncates the base's weights (KaSA)"),
    ("lora_bias", "adds biases"),
    ("modules_to_save", "replaces whole modules"),
    ("trainable_token_indices", "changes tokens' embeddings"),
    ("layer_replication", "repeats layers"),
    ("target_parameters", "adapts bare parameters"),
    ("alora_invocation_tokens", "applies to only some tokens"),
    ("arrow_config", "routes between adapters"),
];

/// PEFT names each new variant `use_…` or `…_config`. These matter only in training.
const TRAINING_OPTIONS: [&str; 9] = [
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "monteclora_config",
    "runtime_config",
    "velora_config",
];

/// The tasks of models that have another head than a language model's, or none.
const OTHER_TASKS: [&str; 4] = ["FEATURE_EXTRACTION", "QUESTION_ANS", "SEQ_CLS", "TOKEN_CLS"];

/// Most other starts take the adapter's first value out of the base, so that it fits no published
/// model, and nothing in its tensors shows that.
const STARTS_THAT_KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

#[derive(Deserialize)]
struct Fields {
    peft_type: Option<String>,
    r: Option<f64>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(super) struct AdapterConfig {
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilized: bool,
    targets: Targets,
}

impl AdapterConfig {
    pub(super) fn parse(json: &[u8]) -> Result<Self, LoadError> {
        let fields: Fields = files::parse_json(ADAPTER_CONFIG_FILE, json)?;
        match fields.peft_type.as_deref() {
            Some("LORA") => refuse_unsupported(&fields.others)?,
            Some(kind) => return Err(needs_merging(format!("it uses {kind} in place of LORA"))),
            None => {
                return Err(LoadError::corrupt(
                    ADAPTER_CONFIG_FILE,
                    "it has no peft_type",
                ));
            }
        }
        Ok(Self {
            ranks: ByModule::new("rank_pattern", fields.rank_pattern, fields.r)?,
            alphas: ByModule::new("alpha_pattern", fields.alpha_pattern, fields.lora_alpha)?,
            is_rank_stabilized: fields.use_rslora.unwrap_or(false),
            targets: files::parse_json(ADAPTER_CONFIG_FILE, json)?,
        })
    }

    /// Refuses a module that has tensors which PEFT would not load.
    pub(super) fn check_targeted(&self, module: &str, layer: usize) -> Result<(), LoadError> {
        self.targets.option_against(module, layer).map_or(Ok(()), |option| {
            Err(LoadError::Unsupported(format!(
                "it has tensors for {module}, which the {option} in {ADAPTER_CONFIG_FILE} leaves \
                 out; load it with PEFT and save it again"
            )))
        })
    }

    #[expect(
        clippy::cast_sign_loss,
        reason = "a negative rank becomes 0, and is refused"
    )]
    pub(super) fn highest_rank(&self) -> Result<usize, LoadError> {
        let highest = (self.ranks.values.iter().copied()).fold(self.ranks.usual, f64::max);
        within(ADAPTER_CONFIG_FILE, "a rank", highest as usize, MAX_RANK)
    }

    /// A module's rank, and what its product is multiplied by.
    #[expect(
        clippy::cast_sign_loss,
        reason = "a negative rank becomes 0, and is refused"
    )]
    pub(super) fn rank_and_scale(&self, module: &str) -> Result<(usize, f32), LoadError> {
        let rank = self.ranks.get(module) as usize;
        let rank = within(ADAPTER_CONFIG_FILE, "a rank", rank, MAX_RANK)?;
        let divisor = if self.is_rank_stabilized {
            (rank as f64).sqrt()
        } else {
            rank as f64
        };
        Ok((rank, (self.alphas.get(module) / divisor) as f32))
    }
}

fn refuse_unsupported(options: &Map<String, Value>) -> Result<(), LoadError> {
    let is_set = |option: &str| match options.get(option) {
        None | Some(Value::Null | Value::Bool(false)) => false,
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(fields)) => !fields.is_empty(),
        Some(_) => true,
    };
    if let Some((option, effect)) = UNSUPPORTED.iter().find(|(option, _)| is_set(option)) {
        return Err(needs_merging(format!("with {option} it {effect}")));
    }
    let is_new_variant = |option: &&String| {
        (option.starts_with("use_") || option.ends_with("_config"))
            && !TRAINING_OPTIONS.contains(&option.as_str())
            && is_set(option)
    };
    if let Some(option) = options.keys().find(is_new_variant) {
        let option = excerpt(option);
        return Err(needs_merging(format!(
            "with {option:?} it is a variant of LoRA"
        )));
    }
    let task = options.get("task_type").and_then(Value::as_str);
    if let Some(task) = task.filter(|task| OTHER_TASKS.contains(task)) {
        return Err(LoadError::Unsupported(format!(
            "its task_type is {task}, so it was not trained to generate text; choose an adapter \
             for CAUSAL_LM"
        )));
    }
    let start = options.get("init_lora_weights").and_then(Value::as_str);
    match start.map(str::to_ascii_lowercase) {
        Some(name) if !STARTS_THAT_KEEP_THE_BASE.contains(&name.as_str()) => {
            Err(LoadError::Unsupported(format!(
                "with init_lora_weights {name} it may have been trained on a changed base; save it \
                 as plain LoRA, with PEFT's path_initial_model_for_weight_conversion, or merge it \
                 into that base with merge_and_unload"
            )))
        }
        _ => Ok(()),
    }
}

/// A number that patterns set for some modules. The first that matches the end of a name wins.
struct ByModule {
    patterns: RegexSet,
    values: Vec<f64>,
    usual: f64,
}

impl ByModule {
    fn new(
        field: &str,
        patterns: Option<Map<String, Value>>,
        usual: Option<f64>,
    ) -> Result<Self, LoadError> {
        let patterns = patterns.unwrap_or_default();
        let unusable = |problem: &str| {
            LoadError::Unsupported(format!(
                "the {field} in {ADAPTER_CONFIG_FILE} {problem}; give it at most {MAX_PATTERNS} \
                 modules' names or plain regular expressions, each with a number"
            ))
        };
        if patterns.len() > MAX_PATTERNS {
            return Err(unusable("is too long"));
        }
        let values = patterns.values().map(Value::as_f64).collect::<Option<_>>();
        let anchored = patterns.keys().map(|key| format!(r"^(?:.*\.)?(?:{key})$"));
        let compiled = RegexSetBuilder::new(anchored).unicode(false).build();
        Ok(Self {
            patterns: compiled.map_err(|_| unusable("has a pattern that cannot be compiled"))?,
            values: values.ok_or_else(|| unusable("has a value that is no number"))?,
            usual: usual.unwrap_or(DEFAULT),
        })
    }

    fn get(&self, module: &str) -> f64 {
        let first = self.patterns.matches(module.as_bytes()).iter().next();
        first.map_or(self.usual, |pattern| self.values[pattern])
    }
}

/// What only a merged copy of the model can do.
pub(super) fn needs_merging(what: impl std::fmt::Display) -> LoadError {
    LoadError::Unsupported(format!(
        "{what}, which an adapter cannot do here; merge it into its base with PEFT's \
         merge_and_unload, and run that as the model"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unused_options_of_old_and_new_releases_of_peft_are_passed_over() {
        for options in [
            r#""enable_lora": null, "merge_weights": false, "fan_in_fan_out": false, "bias": "none""#,
            r#""init_lora_weights": true, "loftq_config": {}, "megatron_core": "megatron.core""#,
            r#""init_lora_weights": "eva", "eva_config": {"rho": 2.0}, "qalora_group_size": 16"#,
            r#""use_bdlora": null, "kasa_config": null, "use_dora": false, "rank_pattern": {}"#,
        ] {
            let json = format!(r#"{{"peft_type": "LORA", "r": 4, "lora_alpha": 2, {options}}}"#);
            let config = AdapterConfig::parse(json.as_bytes()).unwrap();
            assert_eq!(config.rank_and_scale("q_proj").unwrap(), (4, 0.5));
        }
    }

    #[test]
    fn options_that_would_change_the_result_are_refused_by_name() {
        let check = |options: &str| {
            let json = format!(r#"{{"peft_type": "LORA", {options}}}"#);
            AdapterConfig::parse(json.as_bytes())?.check_targeted("model.layers.1.mlp.up_proj", 1)
        };
        for options in [
            r#""use_later_lora": true"#,
            r#""later_config": {"rank": 1}"#,
            r#""task_type": "FEATURE_EXTRACTION""#,
            r#""target_modules": ["proj", "q_proj"]"#,
            r#""target_modules": "up_proj""#,
            r#""exclude_modules": ["1.mlp.up_proj"]"#,
            r#""layers_to_transform": 0"#,
            r#""layers_to_transform": [0, 2]"#,
        ] {
            let message = check(options).unwrap_err().to_string();
            assert!(
                message.contains(options.split('"').nth(1).unwrap()),
                "{message}"
            );
        }
        for options in [
            r#""target_modules": ["mlp.up_proj"], "layers_to_transform": [1]"#,
            r#""target_modules": "all-linear", "exclude_modules": ".*\\.0\\..*""#,
            r#""target_modules": "^(?!.*vision).*_proj", "exclude_modules": null"#,
        ] {
            check(options).unwrap();
        }
    }

    #[test]
    fn the_first_pattern_that_matches_whole_parts_of_a_name_wins() {
        let json = br#"{"peft_type": "LORA", "r": 4, "lora_alpha": 2, "rank_pattern":
            {"layers\\.\\d1\\.mlp\\..*": 1, "proj": 3, "^up_proj": 5, "up_proj": 8}}"#;
        let config = AdapterConfig::parse(json).unwrap();
        for (module, expected) in [
            ("model.layers.11.mlp.up_proj", (1, 2.0)),
            ("model.layers.1.mlp.up_proj", (8, 0.25)),
            ("model.layers.1.mlp.down_proj", (4, 0.5)),
        ] {
            assert_eq!(config.rank_and_scale(module).unwrap(), expected, "{module}");
        }
    }
}
