//! A device processes logits exactly as the host does.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use warmset_engine::{Device, Engine, Format, LogitsProcessors, Request};

use crate::{answer, cases};

/// Their biases are more than a GPU takes in one round.
const REQUESTS: u32 = 72;

fn request(seed: u32) -> Request {
    let share = |of: u32| f32::from(u8::try_from(seed % of).unwrap_or(0));
    let biases = (0..).zip(cases::prompt(seed, 256));
    let bias = |noise: u32| f32::from(u8::try_from(noise).unwrap_or(0)) / 200.0;
    Request {
        temperature: share(3),
        seed: Some(seed.into()),
        logits_processors: LogitsProcessors {
            logit_bias: biases.map(|(token, noise)| (token, bias(noise))).collect(),
            repetition_penalty: [1.0, 0.3, 1.9, 1.0][seed as usize % 4],
            frequency_penalty: share(5) - 2.0,
            presence_penalty: share(7) / 2.0 - 2.0,
            min_p: [0.0, 0.5, 0.0, 0.1, 1.0][seed as usize % 5],
            top_k: [0, 1, 2, 0, 9, 100, usize::MAX][seed as usize % 7],
        },
        ..cases::fixed_length(cases::prompt(seed, 2), 4)
    }
}

pub fn run(device: &Device, model: &Path) -> Result<()> {
    let mut engine = Engine::load(device, model)?;
    biases_and_penalties(&mut engine)?;
    masks(&mut engine)
}

fn biases_and_penalties(engine: &mut Engine) -> Result<()> {
    let mut tokens = |change: fn(&mut Request)| -> Result<Vec<Vec<u32>>> {
        let mut requests: Vec<_> = (0..REQUESTS).map(request).collect();
        requests.iter_mut().for_each(change);
        let answers = answer(engine, &requests)?.into_iter();
        Ok(answers.map(|answer| answer.tokens).collect())
    };
    let on_device = tokens(|_| {})?;
    // Log-probabilities are the model's own, so the host processes a copy of such a request's logits.
    let on_host = tokens(|request| request.top_logprobs = Some(0))?;
    let unprocessed = tokens(|request| request.logits_processors = LogitsProcessors::default())?;
    let differences = |others: &[Vec<u32>]| {
        let pairs = on_device.iter().zip(others);
        pairs.filter(|(one, other)| one != other).count()
    };
    let (wrong, processed) = (differences(&on_host), differences(&unprocessed));
    ensure!(
        wrong == 0,
        "{wrong} answers are not those that the host draws"
    );
    ensure!(
        2 * processed > on_device.len(),
        "only {processed} answers were changed"
    );
    println!(
        "  ok  logits processors changed {processed} of {REQUESTS} answers, each as on the host"
    );
    Ok(())
}

/// A seeded model writes noise, so only its masks can make an answer obey a schema.
fn masks(engine: &mut Engine) -> Result<()> {
    let choices = [json!("no"), json!(12), json!(true)];
    let is_masked = |seed: u32| seed % 3 != 1;
    let masked = |seed| Request {
        format: if is_masked(seed) {
            Format::JsonSchema(json!({"enum": choices}))
        } else {
            Format::Text
        },
        max_tokens: Some(if is_masked(seed) { 16 } else { 4 }),
        ..request(seed)
    };
    let mut requests: Vec<_> = (0..8).map(masked).collect();
    let on_device = answer(engine, &requests)?;
    for request in &mut requests {
        request.top_logprobs = Some(0);
    }
    let on_host = answer(engine, &requests)?;
    for (seed, (found, expected)) in (0..).zip(on_device.iter().zip(on_host)) {
        let text = &found.text;
        let obeys = serde_json::from_str::<Value>(text).is_ok_and(|value| choices.contains(&value));
        ensure!(obeys == is_masked(seed), "answer {seed} is {text:?}");
        ensure!(
            found.tokens == expected.tokens,
            "answer {seed} is {text:?}, and the host draws {:?}",
            expected.text
        );
    }
    println!("  ok  masks held answers to their schema, each as on the host, and spared the rest");
    Ok(())
}
