use std::fs;
use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::NamedTempFile;
use warmset_engine::{
    Device, Engine, LoadError, Message, Outline, Prompt, Quantization, Request, Sampling, Source,
    default_threads,
};
use warmset_test_models::{SeededLlama, Shape, gguf};

use crate::{answer, folder_of, request};

fn load(path: &Path, quantization: Option<Quantization>) -> Result<Engine, LoadError> {
    let source = Source {
        quantization,
        ..path.into()
    };
    Engine::load(&Device::cpu(default_threads()), source)
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(gguf::path(name)).unwrap()
}

fn load_bytes(bytes: &[u8]) -> Result<Engine, LoadError> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    load(file.path(), None)
}

fn refusal(bytes: &[u8]) -> String {
    load_bytes(bytes).err().expect("a refusal").to_string()
}

/// Where the first `name` in the file ends.
fn after(bytes: &[u8], name: &str) -> usize {
    let mut windows = bytes.windows(name.len());
    windows.position(|at| at == name.as_bytes()).unwrap() + name.len()
}

/// The file with one more key.
fn with_key(key: &str, type_number: u32, value: &[u8]) -> Vec<u8> {
    let mut bytes = fixture("bf16.gguf");
    let entry = |key: &str, type_number: u32, value: &[u8]| {
        let length = (key.len() as u64).to_le_bytes();
        [&length, key.as_bytes(), &type_number.to_le_bytes(), value].concat()
    };
    let mut added = entry(key, type_number, value);
    // A second key makes up a length that leaves the data aligned.
    added.extend(entry(&"x".repeat(128 - added.len() - 13), 0, &[0]));
    bytes[16] += 2;
    bytes.splice(24..24, added);
    bytes
}

#[test]
fn a_files_sampling_settings_are_read() {
    let file = NamedTempFile::new().unwrap();
    fs::write(
        &file,
        with_key("general.sampling.top_k", 5, &20_i32.to_le_bytes()),
    )
    .unwrap();
    let expected = Sampling {
        top_k: Some(20),
        ..Sampling::default()
    };
    assert_eq!(
        warmset_engine::recommended_sampling(file.path()).unwrap(),
        expected
    );
    assert_eq!(
        load(file.path(), None).unwrap().intake().sampling(),
        expected
    );
}

#[test]
fn a_converted_model_answers_as_its_safetensors_do_in_each_quantization() {
    let (folder, file) = (folder_of(&gguf::narrow()), gguf::path("bf16.gguf"));
    let chat = Request {
        prompt: Prompt::Chat(vec![Message::new("user", "Où est le 猫 <|end|>?")]),
        top_logprobs: Some(0),
        ..request("", 12)
    };
    let answers = [None, Some(Quantization::Q8_0), Some(Quantization::Q4_0)].map(|to| {
        let [saved, converted] =
            [folder.path(), &file].map(|path| answer(&mut load(path, to).unwrap(), chat.clone()));
        assert_eq!(saved, converted, "{to:?}");
        saved
    });
    assert!(answers[0] != answers[1] && answers[1] != answers[2]);
}

#[test]
fn each_converted_family_scores_a_text_as_its_safetensors_do() {
    let text = "A text that is longer than a window, and than a page of the cache.";
    let scoring = Request {
        score_from: Some(1),
        ..request(text, 1)
    };
    for (name, model) in gguf::families() {
        let folder = tempfile::tempdir().unwrap();
        model.write(folder.path()).unwrap();
        let file = gguf::path(&format!("{name}.gguf"));
        let [saved, converted] = [folder.path(), &file]
            .map(|path| answer(&mut load(path, None).unwrap(), scoring.clone()).prompt_logprobs);
        assert_eq!(saved.len(), text.len() - 1);
        assert_eq!(saved, converted, "{name}");
    }
}

#[test]
fn the_next_token_has_the_odds_that_llama_cpp_gives_it() {
    for file in ["bf16.gguf", "every-type.gguf"] {
        let expected = &gguf::expected()["next_token"][file];
        let request = Request {
            top_logprobs: Some(20),
            ..request(expected["prompt"].as_str().unwrap(), 1)
        };
        let answer = answer(&mut load(&gguf::path(file), None).unwrap(), request);
        for candidate in &answer.logprobs[0].top {
            let wanted = expected["logprobs"][candidate.id as usize].as_f64();
            // What is multiplied by a quantised matrix is rounded to 8 bits first.
            let error = (f64::from(candidate.logprob) - wanted.unwrap()).abs();
            assert!(error < 0.3, "{file}: {candidate:?}, not {wanted:?}");
        }
    }
}

#[test]
fn the_footprint_is_what_the_weights_take() {
    let (device, folder) = (Device::cpu(default_threads()), folder_of(&gguf::wide()));
    let every_type = gguf::path("every-type.gguf");
    for (path, quantization) in [
        (folder.path(), Some(Quantization::Q8_0)),
        (folder.path(), Some(Quantization::Q4_0)),
        (&every_type, None),
    ] {
        let source = Source {
            quantization,
            ..path.into()
        };
        let footprint = device.footprint(&Outline::read(source).unwrap());
        let engine = Engine::load_at_rest(&device, source, &|| {}).unwrap();
        assert_eq!(engine.resident_bytes(), footprint.weight_bytes);
    }
}

#[test]
fn a_matrix_whose_rows_are_not_whole_blocks_stays_as_it_is_stored() {
    let folder = folder_of(&SeededLlama::new(Shape {
        intermediate: 72,
        ..Shape::TINY
    }));
    let (path, quantization) = (folder.path(), Some(Quantization::Q4_0));
    let outline = Outline::read(Source {
        quantization,
        ..path.into()
    })
    .unwrap();
    assert_eq!(outline.format_names(), ["BF16", "Q8_0", "Q4_0"]);
    let mut engine = load(path, quantization).unwrap();
    assert!(!answer(&mut engine, request("Once", 4)).tokens.is_empty());
}

#[test]
fn only_floats_are_quantized_and_only_to_the_listed_types() {
    let refused = load(&gguf::path("every-type.gguf"), Some(Quantization::Q8_0));
    let message = refused.err().unwrap().to_string();
    assert!(message.contains("stored mostly as Q5_K"));
    assert_eq!("q4_0".parse::<Quantization>().unwrap(), Quantization::Q4_0);
    let message = "Q4_K_M".parse::<Quantization>().unwrap_err().to_string();
    assert!(message.contains("Q4_K_M") && message.contains("Q8_0 or Q4_0"));
}

#[test]
fn a_split_file_answers_as_the_whole_one_does() {
    let [whole, split] = ["qwen2.gguf", gguf::PARTS[0]].map(|name| {
        let mut engine = load(&gguf::path(name), None).unwrap();
        answer(&mut engine, request("Once", 8))
    });
    assert_eq!(whole, split);
}

#[test]
fn a_part_that_is_out_of_place_or_cut_off_is_named() {
    let second = fixture(gguf::PARTS[1]);
    for (bytes, cause) in [
        (fixture(gguf::PARTS[2]), "not part 2 of"),
        (fixture("qwen2.gguf"), "not part 2 of"),
        (second[..second.len() - 64].to_vec(), "cut off"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let [first, second, third] = gguf::PARTS.map(|name| folder.path().join(name));
        fs::write(&first, fixture(gguf::PARTS[0])).unwrap();
        fs::write(second, bytes).unwrap();
        fs::write(third, fixture(gguf::PARTS[2])).unwrap();
        let message = load(&first, None).err().expect("a refusal").to_string();
        assert!(
            message.starts_with(gguf::PARTS[1]) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn version_2_is_read_as_version_3_is() {
    let answers = [2, 3].map(|version| {
        let mut bytes = fixture("bf16.gguf");
        bytes[4] = version;
        answer(&mut load_bytes(&bytes).unwrap(), request("Once", 4))
    });
    assert_eq!(answers[0], answers[1]);
}

#[test]
fn what_does_not_run_is_refused_by_name() {
    // A value follows its key and 4 bytes of type, and a string 8 more of length. A matrix's name
    // is followed by 4 bytes of rank, 16 of sizes, 4 of type and 8 of offset.
    let overwritten: [(&str, usize, &[u8], &str); 16] = [
        ("GGUF", 0, &[1], "version 1"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, &[0xff; 8], "tensors, and the limit"),
        ("general.architecture", 12, b"mamba", "\"mamba\""),
        ("tokenizer.ggml.model", 12, b"bert", "\"bert\""),
        ("tokenizer.ggml.pre", 12, b"bloom", "\"bloom\""),
        ("rope.scaling.type", 12, b"dynamo", "\"dynamo\""),
        ("rope.dimension_count", 4, &[8], "count of 8"),
        ("llama.block_count", 4, &[2], "no tensor blk.1."),
        ("llama.block_count", 0, &[6], "not a whole number"),
        ("eos_token_id", 4, &[0, 9], "2304, which is no token"),
        ("attn_q.weight", 20, &[10], "stored as Q2_K"),
        ("attn_q.weight", 20, &[12], "not whole blocks"),
        ("attn_q.weight", 12, &[65], "has shape [65, 64]"),
        ("attn_q.weight", 24, &[0; 8], "two tensors share"),
        ("ffn_up.weight", 20, &[1], "ffn_up in F16"),
    ];
    for (name, skip, new, cause) in overwritten {
        let mut bytes = fixture("bf16.gguf");
        let at = after(&bytes, name) + skip;
        bytes[at..][..new.len()].copy_from_slice(new);
        assert!(refusal(&bytes).contains(cause), "{}", refusal(&bytes));
    }
    let mut renamed = fixture("every-type.gguf");
    let at = after(&renamed, "rope_freqs");
    renamed[at - 1] = b'z';
    for (bytes, cause) in [
        (with_key("split.count", 2, &[3, 0]), "llama-gguf-split"),
        (with_key("llama.expert_count", 0, &[8]), "experts"),
        (with_key("general.alignment", 0, &[0]), "alignment of 0"),
        (with_key("llama.block_count", 0, &[1]), "twice"),
        (renamed, "the tensor \"rope_freqz.weight\""),
        (b"<html>Not found</html>".to_vec(), "not a GGUF file"),
        (b"version https://git-lfs.github".to_vec(), "git lfs pull"),
    ] {
        assert!(refusal(&bytes).contains(cause), "{}", refusal(&bytes));
    }
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    let whole = fixture("bf16.gguf");
    for kept in (0..6000).step_by(7).chain([50_000, whole.len() - 1]) {
        let message = refusal(&whole[..kept]);
        assert!(
            message.contains(&format!("cut off at {kept} ")),
            "{message}"
        );
    }
}

#[test]
fn a_header_with_random_damage_is_refused_or_runs_in_the_memory_that_its_file_warrants() {
    let whole = fixture("every-type.gguf");
    // Its thousands of bytes of tokens would take nearly every hit.
    let settings = 0..after(&whole, "tokenizer.ggml.tokens") + 24;
    let tensors = after(&whole, "tokenizer.ggml.merges")..after(&whole, "blk.1.ffn_up") + 64;
    let (mut random, mut refused) = (ChaCha8Rng::seed_from_u64(7), 0);
    for round in 0..600 {
        let mut bytes = whole.clone();
        for _ in 0..=round % 2 {
            let part = if random.random() { &settings } else { &tensors };
            let at = random.random_range(part.clone());
            match round % 3 {
                0 => bytes[at] ^= 1 << random.random_range(0..8),
                1 => bytes[at] = random.random(),
                _ => bytes[at..at + 4].fill([0, 0x7f, 0xff][random.random_range(0..3)]),
            }
        }
        let Ok(mut engine) = load_bytes(&bytes) else {
            refused += 1;
            continue;
        };
        if engine.submit(0, request("Once", 1)).is_ok() {
            // Settings that are wrong but well formed may leave no number to draw from.
            let _ = engine.step();
        }
        engine.abort_all();
        engine.rest();
        assert!(engine.resident_bytes() < 3 * whole.len() as u64);
    }
    assert!((300..600).contains(&refused), "{refused}");
}

#[test]
fn keys_that_change_the_result_are_applied_or_refused() {
    let asking = Request {
        top_logprobs: Some(0),
        ..request("Once upon", 1)
    };
    let ask = |bytes: &[u8]| answer(&mut load_bytes(bytes).unwrap(), asking.clone());
    let plain = ask(&fixture("bf16.gguf"));
    let scaled = |factor: f32| {
        ask(&with_key(
            "llama.rope.scaling.attn_factor",
            6,
            &factor.to_le_bytes(),
        ))
    };
    assert_eq!(scaled(1.0), plain);
    assert_ne!(scaled(1.5).logprobs, plain.logprobs);

    let ended = ask(&with_key("tokenizer.ggml.add_eos_token", 7, &[1]));
    assert_eq!(ended.prompt_tokens, plain.prompt_tokens + 1);

    let message = refusal(&with_key("llama.attention.causal", 7, &[0]));
    assert!(message.contains("not causal"), "{message}");
}
