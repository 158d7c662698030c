//! Blends, and new weights in place of old ones.

use std::fs::{self, File};
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;
use warmset_engine::{Blend, Outline, Quantization, Source, Update};
use warmset_inference::files::SINGLE_WEIGHT_FILE;
use warmset_test_models::{Dtype, Family, SeededAdapter, SeededLlama, Shape, gguf, tuned};

use crate::folder_of;
use crate::tuned::{Damage, add_tensor, error, load, rename_tensors, signature, spoil, written};

fn blend<'a>(model: &'a Path, path: &'a Path, alpha: f32) -> Source<'a> {
    Source {
        blend: Some(Blend { path, alpha }),
        ..model.into()
    }
}

fn rewrite(file: &Path, model: &SeededLlama) {
    model.write(file.parent().unwrap()).unwrap();
}

fn tiny(seed: u64) -> TempDir {
    folder_of(&SeededLlama::tiny().seed(seed))
}

#[test]
fn a_blend_scores_a_text_as_transformers_does_with_the_averaged_weights() {
    for family in tuned::BLENDED {
        let [model, other] = [0, 1].map(|seed| written(|to| family.seeded(seed).write(to)));
        let error = |alpha| {
            let mut engine = load(blend(model.path(), other.path(), alpha));
            error(&mut engine, "blend", family)
        };
        assert!(error(tuned::ALPHA) < 0.25, "{family:?}");
        assert!(error(tuned::ALPHA + 0.1) > 0.5, "{family:?}");
    }
}

#[test]
fn the_ends_of_a_blend_are_its_models_however_they_are_saved_or_quantised() {
    let (model, other) = (tiny(0), folder_of(&SeededLlama::tiny().seed(1).shards(3)));
    let weights = model.path().join(SINGLE_WEIGHT_FILE);
    add_tensor(&weights, "model.layers.0.self_attn.rotary_emb.inv_freq");
    for quantization in [None, Some(Quantization::Q4_0)] {
        let signature = |source| {
            signature(&mut load(Source {
                quantization,
                ..source
            }))
        };
        for (alpha, end) in [(0.0, &model), (1.0, &other)] {
            let blended = signature(blend(model.path(), other.path(), alpha));
            assert_eq!(blended, signature(end.path().into()), "{alpha}");
        }
    }
}

#[test]
fn a_blend_has_the_precision_of_its_first_model() {
    let family = Family::Mistral;
    let model = written(|folder| family.write(folder));
    let [coarse, fine] = [Dtype::Bf16, Dtype::F32].map(|dtype| {
        let other = written(|folder| family.seeded(1).dtype(dtype).write(folder));
        signature(&mut load(blend(model.path(), other.path(), 0.5)))
    });
    assert_eq!(coarse, fine);
}

#[test]
fn a_blend_of_unlike_models_names_the_first_difference() {
    let model = tiny(0);
    let refusal = |other: &Path, cause: &str| {
        let refusal = Outline::read(blend(model.path(), other, 0.5)).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    };
    let shaped = |change: fn(&mut Shape)| {
        let mut shape = Shape::TINY;
        change(&mut shape);
        folder_of(&SeededLlama::new(shape))
    };
    let shallower = shaped(|shape| shape.layers = 1);
    refusal(
        shallower.path(),
        "11 tensors to the model's 20, and no model.layers.1",
    );
    let untied = shaped(|shape| shape.tied = false);
    refusal(untied.path(), "the model has no lm_head.weight");
    let wider = shaped(|shape| shape.intermediate = 288);
    refusal(
        wider.path(),
        "shape [192, 288], and the model's has [192, 256]",
    );
    let recut = shaped(|shape| (shape.heads, shape.kv_heads, shape.head_dim) = (6, 2, 32));
    refusal(recut.path(), "other parts");
    refusal(&gguf::path("every-type.gguf"), "cannot be blended");
}

#[test]
fn new_weights_answer_as_a_fresh_load_does_in_the_memory_of_the_old() {
    let adapter = written(|folder| SeededAdapter::of(Family::Qwen2).write(folder));
    for (family, quantization) in [
        (Family::Qwen2, None),
        (Family::Gemma3, Some(Quantization::Q8_0)),
        (Family::Phi3, Some(Quantization::Q4_0)),
    ] {
        let folders = [0, 1].map(|seed| written(|folder| family.seeded(seed).write(folder)));
        let [old, new] = folders.each_ref().map(|folder| Source {
            quantization,
            ..folder.path().into()
        });
        let mut engine = load(old);
        let (before, bytes) = (signature(&mut engine), engine.resident_bytes());
        if family == Family::Qwen2 {
            engine.load_adapter(adapter.path(), &|| {}).unwrap();
        }
        engine.update(Update::check(new, &|| {}).unwrap()).unwrap();
        assert_eq!(signature(&mut engine), signature(&mut load(new)));
        assert_ne!(signature(&mut engine), before);
        assert_eq!(engine.resident_bytes(), bytes);
    }
}

#[test]
fn new_weights_bring_their_own_end_tokens() {
    let (old, new) = (tiny(0), tiny(0));
    let mut engine = load(old.path());
    let first = crate::answer(&mut engine, crate::request("a", 4)).tokens[0];
    let generation = json!({"eos_token_id": first}).to_string();
    fs::write(new.path().join("generation_config.json"), generation).unwrap();
    (engine.update(Update::check(new.path(), &|| {}).unwrap())).unwrap();
    assert_eq!(crate::answer(&mut engine, crate::request("a", 4)).text, "");
}

#[test]
fn a_bad_update_leaves_the_old_weights_serving() {
    let mut engine = load(tiny(0).path());
    let before = signature(&mut engine);
    let damages: [Damage; 6] = [
        (spoil, "a NaN"),
        (|file| rename_tensors(file, "1.mlp.up", "1.up"), "no tensor"),
        (|file| add_tensor(file, "value_head.weight"), "in place"),
        (
            |file| fs::write(file.with_file_name("tokenizer.json"), "{").unwrap(),
            "tokenizer.json",
        ),
        (
            |file| rewrite(file, &SeededLlama::tiny().dtype(Dtype::F16)),
            "in place",
        ),
        (
            |file| {
                let scaling = json!({"rope_type": "linear", "factor": 2});
                rewrite(file, &SeededLlama::tiny().rope_scaling(scaling));
            },
            "in place",
        ),
    ];
    for (damage, cause) in damages {
        let new = tiny(1);
        damage(&new.path().join(SINGLE_WEIGHT_FILE));
        let update = Update::check(new.path(), &|| {});
        let refusal = update.and_then(|it| engine.update(it)).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
        assert_eq!(signature(&mut engine), before);
    }
}

#[test]
fn a_mixture_of_two_revisions_never_runs() {
    let (old, new) = (tiny(0), tiny(1));
    let mut engine = load(old.path());
    let before = signature(&mut engine);
    let update = Update::check(new.path(), &|| {}).unwrap();
    let weights = File::options()
        .write(true)
        .open(new.path().join(SINGLE_WEIGHT_FILE))
        .unwrap();
    weights
        .set_len(weights.metadata().unwrap().len() / 2)
        .unwrap();
    assert!(engine.update(update).is_err());
    assert!(engine.wake().unwrap_err().to_string().contains("cut off"));

    (engine.update(Update::check(old.path(), &|| {}).unwrap())).unwrap();
    assert_eq!(signature(&mut engine), before);
}
