//! What can be known of an adapter for any model, including one that only an external runtime runs.

use std::path::Path;

use serde_json::Value;
use warmset_inference::files::{self, ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILE, CONFIG_FILE};

use super::config::AdapterConfig;
use super::outline::{AdapterOutline, for_another_model, read_files, unprefixed};
use crate::LoadError;
use crate::model::{Header, Outline};

/// The projections whose input is a layer's own, in every family.
const INPUT_PROJECTIONS: [&str; 2] = [".q_proj.lora_A.weight", ".qkv_proj.lora_A.weight"];
/// Parts of the names of modules that have sizes of their own.
const OTHER_TOWERS: [&str; 4] = ["vision", "visual", "audio", "encoder"];

/// The highest rank of the adapter in `folder`. Other methods and variants are refused.
pub fn adapter_rank(folder: &Path) -> Result<usize, LoadError> {
    let (config, _) = read_files(folder)?;
    AdapterConfig::parse(config.as_bytes())?.highest_rank()
}

/// Refuses an adapter that was made for another model. For a family that this engine does not run,
/// only the width and the number of layers are compared.
pub fn check_adapter(model: &Path, adapter: &Path) -> Result<(), LoadError> {
    if let Ok(outline) = Outline::read(model) {
        return AdapterOutline::read(&outline, adapter).map(drop);
    }
    let (_, file) = read_files(adapter)?;
    let header = Header::read(&file.name, file.bytes, |range| file.read(range))?;
    let config: Value = files::read_json_or_default(model, CONFIG_FILE).unwrap_or_default();
    let config = config.get("text_config").unwrap_or(&config);
    let size = |name: &str| usize::try_from(config[name].as_u64()?).ok();
    let (width, layers) = (size("hidden_size"), size("num_hidden_layers"));
    let mut has_factors = false;
    for (name, sizes) in header.sizes() {
        has_factors |= name.contains(".lora_");
        if OTHER_TOWERS.iter().any(|tower| name.contains(tower)) {
            continue;
        }
        let layer = name.split_once("layers.").map(|(_, rest)| rest);
        let layer = layer.and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        let is_too_deep = layer.zip(layers).is_some_and(|(at, count)| at >= count);
        let is_other_width = INPUT_PROJECTIONS.iter().any(|end| name.ends_with(end))
            && width.is_some_and(|width| sizes.last() != Some(&width));
        if is_too_deep || is_other_width {
            return Err(for_another_model(format!(
                "it has {} of shape {sizes:?}, which does not fit the model's {CONFIG_FILE}",
                unprefixed(&name)
            )));
        }
    }
    let problem = format!("it has none of the LoRA tensors that {ADAPTER_CONFIG_FILE} describes");
    (has_factors.then_some(())).ok_or_else(|| LoadError::corrupt(ADAPTER_WEIGHT_FILE, problem))
}
