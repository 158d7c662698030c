//! Low-rank adapters, against what PEFT computed.

use std::fs;
use std::path::Path;

use serde_json::json;
use warmset_engine::{AdapterOutline, Outline, Quantization, Source};
use warmset_inference::files::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILE};
use warmset_test_models::{Dtype, Family, SeededAdapter, SeededLlama, Shape, tuned};

use crate::folder_of;
use crate::tuned::{
    Damage, add_tensor, cpu, error, load, rename_tensors, signature, spoil, written,
};

const TOLERANCE: f32 = 0.02;

fn tiny() -> SeededAdapter {
    SeededAdapter::new(Shape::TINY)
}

#[test]
fn each_adapter_scores_a_text_as_peft_does_and_its_base_alone_does_not() {
    for (family, adapter) in tuned::adapters() {
        let base = written(|folder| family.seeded(0).dtype(Dtype::F32).write(folder));
        let mut engine = load(base.path());
        assert!(error(&mut engine, "adapter", family) > 10.0 * TOLERANCE);
        let adapter = written(|folder| adapter.write(folder));
        engine.load_adapter(adapter.path(), &|| {}).unwrap();
        let error = error(&mut engine, "adapter", family);
        assert!(error < TOLERANCE, "{family:?}: {error}");
    }
}

#[test]
fn an_adapter_runs_on_a_base_in_bf16_or_quantised() {
    let (family, adapter) = &tuned::adapters()[0];
    let base = written(|folder| family.write(folder));
    let adapter = written(|folder| adapter.write(folder));
    for (quantization, tolerance) in [(None, 0.25), (Some(Quantization::Q8_0), 0.6)] {
        let mut engine = load(Source {
            quantization,
            ..base.path().into()
        });
        assert!(error(&mut engine, "adapter", *family) > 5.0 * tolerance);
        engine.load_adapter(adapter.path(), &|| {}).unwrap();
        let error = error(&mut engine, "adapter", *family);
        assert!(error < tolerance, "{quantization:?}: {error}");
    }
}

#[test]
fn nothing_of_one_adapter_is_left_for_the_next_or_for_the_base() {
    let base = folder_of(&SeededLlama::tiny());
    let adapters = [1, 2].map(|seed| written(|folder| tiny().seed(seed).write(folder)));
    let mut engine = load(base.path());
    let (unadapted, base_bytes) = (signature(&mut engine), engine.resident_bytes());
    for adapter in &adapters {
        let mut fresh = load(base.path());
        fresh.load_adapter(adapter.path(), &|| {}).unwrap();
        engine.load_adapter(adapter.path(), &|| {}).unwrap();
        assert_eq!(signature(&mut engine), signature(&mut fresh));
        assert_ne!(signature(&mut engine), unadapted);
    }
    engine.remove_adapter();
    assert_eq!(signature(&mut engine), unadapted);
    assert_eq!(engine.resident_bytes(), base_bytes);
}

#[test]
fn an_adapters_footprint_is_what_it_takes() {
    let base = folder_of(&SeededLlama::tiny());
    let adapter = tiny().ranks(&[("q_proj", 30), ("v_proj", 3), ("up_proj", 8)]);
    let adapter = written(|folder| adapter.write(folder));
    let mut engine = load(base.path());
    let outline = AdapterOutline::read(engine.outline(), adapter.path()).unwrap();
    let footprint = cpu().adapter_footprint(engine.outline(), &outline);

    let awake_bytes = engine.resident_bytes();
    engine.rest();
    let resting_bytes = engine.resident_bytes();
    engine.load_adapter(adapter.path(), &|| {}).unwrap();
    assert_eq!(
        engine.resident_bytes() - resting_bytes,
        footprint.weight_bytes
    );
    engine.wake().unwrap();
    let all_bytes = footprint.weight_bytes + footprint.workspace_bytes;
    assert_eq!(engine.resident_bytes() - awake_bytes, all_bytes);
}

#[test]
fn what_else_is_saved_with_an_adapter_changes_nothing() {
    let base = folder_of(&SeededLlama::tiny());
    let adapter = written(|folder| tiny().write(folder));
    let mut engine = load(base.path());
    engine.load_adapter(adapter.path(), &|| {}).unwrap();
    let plain = signature(&mut engine);

    let options = json!({"modules_to_save": [], "alpha_pattern": null, "a_later_option": 1});
    tiny().with(&options).write(adapter.path()).unwrap();
    let config = adapter.path().join(ADAPTER_CONFIG_FILE);
    let marked = format!("\u{feff}{}", fs::read_to_string(&config).unwrap());
    fs::write(config, marked).unwrap();
    let weights = adapter.path().join(ADAPTER_WEIGHT_FILE);
    rename_tensors(&weights, "model.model.", "model.language_model.model.");
    add_tensor(&weights, "model.vision_tower.layers.0.q_proj.lora_A.weight");
    engine.load_adapter(adapter.path(), &|| {}).unwrap();
    assert_eq!(signature(&mut engine), plain);
}

#[test]
fn an_option_that_cannot_be_run_is_refused_by_name() {
    let model = Outline::read(folder_of(&SeededLlama::tiny()).path()).unwrap();
    for (options, cause) in [
        (json!({"use_dora": true}), "(DoRA)"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"alora_invocation_tokens": [1]}), "merge_and_unload"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"init_lora_weights": "loftq"}), "loftq"),
        (json!({"init_lora_weights": "astra"}), "astra"),
        (json!({"init_lora_weights": "lora_ga"}), "lora_ga"),
        (json!({"kasa_config": {"beta": 0.1}}), "(KaSA)"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"peft_type": null}), "no peft_type"),
        (json!({"r": 257}), "from 1 to 256"),
        (json!({"r": -1}), "from 1 to 256"),
        (json!({"r": 16}), "the config gives it rank 16"),
        (json!({"rank_pattern": {"(": 8}}), "rank_pattern"),
        (json!({"alpha_pattern": {"q_proj": "x"}}), "no number"),
        (json!({"layers_to_transform": [2]}), "does not have"),
        (json!({"layers_to_transform": []}), "no LoRA tensors"),
    ] {
        let adapter = written(|folder| tiny().with(&options).write(folder));
        let refusal = AdapterOutline::read(&model, adapter.path()).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{options}: {refusal}");
    }
    let encoder = Outline::read(written(|folder| Family::Bert.write(folder)).path()).unwrap();
    let adapter = written(|folder| tiny().write(folder));
    let refusal = AdapterOutline::read(&encoder, adapter.path()).unwrap_err();
    assert!(refusal.to_string().contains("embedding model"), "{refusal}");
}

#[test]
fn bad_weights_are_named_and_leave_the_base_as_it_was() {
    let mut engine = load(folder_of(&SeededLlama::tiny()).path());
    let unadapted = signature(&mut engine);
    let for_a_wider_model = |file: &Path| {
        let shape = Shape {
            intermediate: 288,
            ..Shape::TINY
        };
        (SeededAdapter::new(shape).write(file.parent().unwrap())).unwrap();
    };
    let damages: [Damage; 7] = [
        (for_a_wider_model, "[288, 8], and the model needs [256, 8]"),
        (spoil, "a NaN"),
        (|file| fs::remove_file(file).unwrap(), "save_pretrained"),
        (|file| fs::write(file, "{}").unwrap(), "cut off"),
        (|file| add_tensor(file, "lm_head.lora_A.weight"), "lm_head"),
        (
            |file| add_tensor(file, "layers.0.x.bias"),
            "layers.0.x.bias",
        ),
        (
            |file| rename_tensors(file, "o_proj.lora_B", "vision_tower.x"),
            "no tensor model.layers.0.self_attn.o_proj.lora_B.weight",
        ),
    ];
    for (damage, cause) in damages {
        let adapter = written(|folder| tiny().write(folder));
        engine.load_adapter(adapter.path(), &|| {}).unwrap();
        damage(&adapter.path().join(ADAPTER_WEIGHT_FILE));
        let refusal = engine.load_adapter(adapter.path(), &|| {}).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
        assert_eq!(signature(&mut engine), unadapted);
    }
}
