use std::collections::HashSet;
use std::fs;

use warmset_engine::{
    Device, Engine, FinishReason, LogitsProcessors, Outline, Prompt, Request, RequestError,
    default_threads,
};
use warmset_test_models::SeededLlama;

use crate::{answer, folder_of, load, request};

fn tiny() -> Engine {
    load(&folder_of(&SeededLlama::tiny())).unwrap()
}

#[test]
fn a_seed_repeats_an_answer_and_no_seed_does_not() {
    let mut engine = tiny();
    let mut draw = |seed| {
        let request = Request {
            temperature: 2.0,
            top_p: 0.95,
            seed,
            ignore_eos: true,
            ..request("Once", 24)
        };
        answer(&mut engine, request).tokens
    };
    assert_eq!(draw(Some(1)), draw(Some(1)));
    assert_ne!(draw(Some(1)), draw(Some(2)));
    assert_ne!(draw(None), draw(None));
}

#[test]
fn previews_are_the_start_of_the_answer_and_neither_change_it_nor_show_a_stop_string() {
    let mut engine = tiny();
    for seed in 0..12 {
        let mut request = Request {
            temperature: 2.0,
            seed: Some(seed),
            ignore_eos: true,
            ..request("Once", 60)
        };
        let free: Vec<_> = answer(&mut engine, request.clone()).text.chars().collect();
        if seed % 2 == 1 {
            request.stop = vec![free[free.len() / 2..][..4].iter().collect()];
        }
        let unwatched = answer(&mut engine, request.clone());

        engine.submit(0, request).unwrap();
        let mut pieces = Vec::new();
        let watched = (0..).find_map(|step| {
            if step % (1 + seed % 3) == 0 {
                engine.preview(|_, text| pieces.push(text.to_owned()));
            }
            engine.step().unwrap().pop()
        });
        assert_eq!(watched.as_ref(), Some(&unwatched), "seed {seed}");
        assert!(pieces.len() > 1, "seed {seed}: {pieces:?}");
        assert!(unwatched.text.starts_with(&pieces.concat()), "seed {seed}");
    }
}

#[test]
fn choices_differ_and_come_as_one_completion_that_starts_with_the_lone_answer() {
    let mut engine = tiny();
    let mut draw = |choices| {
        let request = Request {
            temperature: 2.0,
            seed: Some(1),
            ignore_eos: true,
            choices,
            ..request("Once", 12)
        };
        answer(&mut engine, request)
    };
    // More than a step holds, so they finish at different times.
    let (many, lone) = (draw(128), draw(1));
    let distinct: HashSet<_> = many.choices().map(|choice| &choice.tokens).collect();
    assert_eq!((distinct.len(), many.completion_tokens()), (128, 128 * 12));
    assert_eq!(many.tokens, lone.tokens);
    assert!(engine.is_idle());
}

#[test]
fn a_bias_picks_a_token_until_its_penalty_outweighs_it() {
    let mut engine = tiny();
    let processed = |token, frequency_penalty| Request {
        logits_processors: LogitsProcessors {
            logit_bias: [(token, 100.0)].into(),
            frequency_penalty,
            ..LogitsProcessors::default()
        },
        ignore_eos: true,
        ..request("Once", 80)
    };
    assert_eq!(answer(&mut engine, processed(65, 0.0)).tokens, [65; 80]);
    let tired = answer(&mut engine, processed(65, 2.0)).tokens;
    assert!(tired[..30] == [65; 30] && tired != [65; 80], "{tired:?}");

    let refusal = engine.submit(0, processed(100_000, 0.0)).unwrap_err();
    assert!(refusal.to_string().contains("token 100000"), "{refusal}");
}

#[test]
fn any_end_token_of_the_generation_config_ends_the_answer() {
    let folder = folder_of(&SeededLlama::tiny());
    let free = answer(&mut load(&folder).unwrap(), request("Once", 8));
    assert_eq!(
        (free.finish_reason, free.tokens.len()),
        (FinishReason::Length, 8)
    );

    let config = format!(r#"{{"eos_token_id": [257, {}]}}"#, free.tokens[0]);
    fs::write(folder.path().join("generation_config.json"), config).unwrap();
    let ended = answer(&mut load(&folder).unwrap(), request("Once", 8));
    assert_eq!(
        (ended.finish_reason, ended.text.as_str()),
        (FinishReason::Stop, "")
    );
    assert_eq!(ended.tokens, free.tokens[..1]);
}

#[test]
fn a_prompt_and_its_answer_may_fill_the_context_but_not_pass_it() {
    let mut engine = tiny();
    let prompt = "x".repeat(engine.context_length() - 2);
    let to_the_end = Request {
        max_tokens: None,
        ignore_eos: true,
        ..request(&prompt, 0)
    };
    assert_eq!(answer(&mut engine, to_the_end).tokens.len(), 2);

    let too_long = RequestError::PromptTooLong {
        prompt_tokens: 510,
        max_tokens: 3,
        context_length: 512,
    };
    assert_eq!(engine.submit(0, request(&prompt, 3)), Err(too_long));
    let huge = engine.submit(0, request(&"x".repeat(1 << 20), 1));
    assert!(
        matches!(huge, Err(RequestError::PromptTooLarge { .. })),
        "{huge:?}"
    );
}

#[test]
fn a_bad_request_is_refused_by_its_field() {
    let mut engine = tiny();
    let good = || request("Once", 1);
    for (field, request) in [
        ("max_tokens", request("Once", 0)),
        ("prompt", request("", 1)),
        ("prompt", Request::greedy(Prompt::Chat(Vec::new()))),
        ("prompt", Request::greedy(Prompt::Tokens(vec![258]))),
        (
            "temperature",
            Request {
                temperature: f32::NAN,
                ..good()
            },
        ),
        (
            "top_p",
            Request {
                top_p: 1.5,
                ..good()
            },
        ),
        (
            "stop",
            Request {
                stop: vec![String::new()],
                ..good()
            },
        ),
        (
            "top_logprobs",
            Request {
                top_logprobs: Some(21),
                ..good()
            },
        ),
    ] {
        let refusal = engine.submit(0, request).unwrap_err();
        assert!(
            matches!(refusal, RequestError::Invalid { param, .. } if param == field),
            "{refusal}"
        );
    }
    assert!(engine.is_idle());
}

#[test]
fn an_aborted_batch_leaves_no_trace() {
    let mut engine = tiny();
    let before = answer(&mut engine, request("Once", 8));
    for id in 0.. {
        if !engine.has_room() {
            break;
        }
        engine.submit(id, request("Other", 100)).unwrap();
    }
    engine.step().unwrap();
    engine.abort_all();
    assert!(engine.is_idle());
    assert_eq!(answer(&mut engine, request("Once", 8)), before);
}

#[test]
fn resting_frees_all_but_the_weights_and_loses_no_request() {
    let folder = folder_of(&SeededLlama::tiny());
    let mut engine = load(&folder).unwrap();
    let expected = answer(&mut engine, request("Once", 8));
    let needs = Device::cpu(default_threads()).footprint(&Outline::read(folder.path()).unwrap());
    let least_awake = needs.weight_bytes + needs.workspace_bytes + 512 * needs.kv_bytes_per_token;
    assert!(engine.resident_bytes() >= least_awake);

    engine.submit(0, request("Once", 8)).unwrap();
    engine.step().unwrap();
    engine.rest();
    assert!(
        (needs.weight_bytes..needs.weight_bytes * 101 / 100).contains(&engine.resident_bytes())
    );
    let finished = (0..8).flat_map(|_| engine.step().unwrap());
    assert_eq!(finished.collect::<Vec<_>>(), [expected]);
}
