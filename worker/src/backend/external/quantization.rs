//! The methods of quantisation whose names vLLM, SGLang and transformers share.

use warmset_core::Quantization;

use crate::backend::architecture::Architecture;

/// How the names of those that convert 16-bit weights to 8 bits while they load begin.
const EIGHT_BITS: [&str; 3] = ["fp8", "mxfp8", "int8"];
/// How the names of the others begin.
const OTHERS: [&str; 10] = [
    "auto_",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "experts_int8",
    "gptq",
    "modelopt",
    "moe_wna16",
    "mxfp4",
    "nvfp4",
];
/// A little over half, for the scales and for layers that stay as they are, such as a vision encoder.
const EIGHT_BIT_PERCENT: u64 = 55;

/// A job may write a name in any case, and servers accept these names only in lower case.
pub fn spelling(quantization: &Quantization) -> String {
    if is_one_of(quantization, &EIGHT_BITS) || is_one_of(quantization, &OTHERS) {
        return quantization.as_str().to_ascii_lowercase();
    }
    quantization.to_string()
}

/// The size of the weights once they are loaded. A quantised checkpoint is loaded as it is stored.
pub fn loaded_bytes(file_bytes: u64, model: &Architecture, asked: Option<&Quantization>) -> u64 {
    let is_known = model.embedding_bytes > 0;
    if !is_known || model.is_quantized || !asked.is_some_and(|it| is_one_of(it, &EIGHT_BITS)) {
        return file_bytes;
    }
    let kept_bytes = model.embedding_bytes.min(file_bytes);
    kept_bytes + (file_bytes - kept_bytes) / 100 * EIGHT_BIT_PERCENT
}

fn is_one_of(quantization: &Quantization, starts: &[&str]) -> bool {
    let name = quantization.as_str().to_ascii_lowercase();
    starts.iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::backend::architecture::tests::llama_with;

    #[test]
    fn only_a_shared_name_is_put_in_lower_case() {
        let spelt = ["FP8", "AWQ_Marlin", "Q4_K_M"].map(|name| spelling(&name.parse().unwrap()));
        assert_eq!(spelt, ["fp8", "awq_marlin", "Q4_K_M"]);
    }

    #[test]
    fn only_weights_that_are_converted_while_they_load_shrink() {
        let plain = llama_with(&json!({"vocab_size": 100}));
        let checkpoint = llama_with(&json!({"quantization_config": {"quant_method": "fp8"}}));
        let embedding_bytes = 100 * 4096 * 4;
        let layer_bytes = |model, name: &str| {
            let asked = name.parse().ok();
            loaded_bytes(embedding_bytes + 1000, model, asked.as_ref()) - embedding_bytes
        };
        assert_eq!(layer_bytes(&plain, "FP8"), 550);
        for (model, name) in [(&plain, ""), (&plain, "awq"), (&checkpoint, "fp8")] {
            assert_eq!(layer_bytes(model, name), 1000);
        }
    }
}
