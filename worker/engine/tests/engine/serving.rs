//! What the scheduler does for many requests must never show in an answer.

use std::time::Duration;

use warmset_engine::{Completion, Engine, FinishReason, Prompt, Request};
use warmset_test_models::SeededLlama;

use crate::{answer, folder_of, load, request};

fn drain(engine: &mut Engine) -> (Vec<Completion>, usize) {
    let (mut answers, mut steps) = (Vec::new(), 0);
    while !engine.is_idle() {
        answers.extend(engine.step().unwrap());
        steps += 1;
    }
    answers.sort_by_key(|answer| answer.id);
    (answers, steps)
}

fn tokens(length: u32) -> Vec<u32> {
    (0..length).map(|at| at * at % 251).collect()
}

#[test]
fn an_answer_is_the_same_to_the_bit_whatever_it_shares() {
    let mut engine = load(&folder_of(&SeededLlama::tiny())).unwrap();
    // They part before, at and after the edge of a page, and some not at all.
    let requests = [
        (300, 9),
        (300, 0),
        (288, 0),
        (287, 5),
        (289, 40),
        (300, 9),
        (3, 2),
    ];
    let requests = requests.map(|(common, own)| Request {
        prompt: Prompt::Tokens([tokens(common), vec![255; own]].concat()),
        temperature: 1.0,
        seed: Some(1),
        choices: 2,
        top_logprobs: Some(2),
        ignore_eos: true,
        ..request("", 6)
    });
    let alone = (0..).zip(&requests).map(|(id, request)| {
        engine.rest();
        engine.submit(id, request.clone()).unwrap();
        drain(&mut engine).0.remove(0)
    });
    let alone: Vec<_> = alone.collect();

    engine.rest();
    for is_cached in [false, true] {
        for (id, request) in (0..).zip(&requests) {
            engine.submit(id, request.clone()).unwrap();
        }
        let (together, steps) = drain(&mut engine);
        assert_eq!(together, alone);
        assert!(
            !is_cached || steps == 6,
            "the prompts took steps of their own"
        );
    }
}

#[test]
fn a_scored_prompt_has_the_log_probabilities_that_generating_it_gave() {
    let mut engine = load(&folder_of(&SeededLlama::tiny())).unwrap();
    let generating = Request {
        prompt: Prompt::Tokens(tokens(40)),
        temperature: 1.0,
        top_logprobs: Some(2),
        ignore_eos: true,
        ..request("", engine.context_length() - 40)
    };
    let generated = answer(&mut engine, generating.clone());
    let scoring = |from| Request {
        prompt: Prompt::Tokens([tokens(40), generated.tokens.clone()].concat()),
        max_tokens: Some(0),
        score_from: Some(from),
        ..generating.clone()
    };
    let scored = answer(&mut engine, scoring(40));
    assert_eq!(scored.prompt_logprobs, generated.logprobs);
    assert_eq!((scored.tokens.len(), scored.text.as_str()), (0, ""));

    let whole = answer(&mut engine, scoring(0)).prompt_logprobs;
    assert_eq!(whole[39..], generated.logprobs);
    assert_eq!(answer(&mut engine, scoring(9999)).prompt_logprobs, []);
}

#[test]
fn a_stop_string_ends_the_answer_at_the_token_that_completes_it() {
    let mut engine = load(&folder_of(&SeededLlama::tiny())).unwrap();
    let spelling = |seed, stop: &[&str]| {
        let mut request = request("Once", 60);
        // The bytes of "a", "b", "\n" and "é", in any order.
        let bytes = [97, 98, 10, 0xc3, 0xa9];
        request.logits_processors.logit_bias = bytes.map(|token| (token, 100.0)).into();
        request.logits_processors.frequency_penalty = 2.0;
        (request.temperature, request.seed) = (2.0, Some(seed));
        request.stop = stop.iter().map(|&stop| stop.into()).collect();
        request
    };
    for stop in ["ab", "b\n", "é"] {
        let mut answers = (0..100).map(|seed| (seed, answer(&mut engine, spelling(seed, &[]))));
        let (seed, free) = answers.find(|(_, free)| free.text.contains(stop)).unwrap();
        let bytes: Vec<u32> = stop.bytes().map(u32::from).collect();
        let start = free.tokens.windows(2).position(|pair| pair == bytes);
        let stopped = answer(&mut engine, spelling(seed, &["never", stop]));
        assert_eq!(stopped.tokens, free.tokens[..start.unwrap() + 2]);
        assert_eq!(stopped.text, free.text.split_once(stop).unwrap().0);
        assert_eq!(stopped.finish_reason, FinishReason::Stop);
    }
}

#[test]
fn a_time_limit_cuts_off_only_a_request_that_is_unfinished_when_it_passes() {
    let mut engine = load(&folder_of(&SeededLlama::tiny())).unwrap();
    let (instant, ample) = (Duration::from_nanos(1), Duration::from_hours(1));
    for (id, (max_tokens, limit)) in (0..).zip([(9, instant), (1, instant), (9, ample)]) {
        let mut request = request("Once", max_tokens);
        request.ignore_eos = true;
        let prepared = engine.intake().prepare(request).unwrap();
        engine.enqueue(id, prepared, Some(limit)).unwrap();
    }
    let finished = (0..9).flat_map(|_| engine.step_freeing(&mut || false).unwrap());
    let ends = finished.map(|request| (request.is_timed_out(), request.completion_tokens()));
    assert_eq!(
        ends.collect::<Vec<_>>(),
        [(true, 1), (false, 1), (false, 9)]
    );
}
