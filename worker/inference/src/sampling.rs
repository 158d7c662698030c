//! The sampling settings that a model may recommend, and that a job or a request may override.

use std::path::Path;

use serde::Deserialize;

use crate::files::{self, GENERATION_CONFIG_FILE};
use crate::{LoadError, Request, RequestError};

/// What one source says about sampling. The names are those of `generation_config.json`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    /// Zero or less keeps every token.
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// Only shortens an answer whose request has no token limit.
    pub max_new_tokens: Option<usize>,
    /// `false` takes the likeliest token whatever this source's temperature is, as in transformers.
    pub do_sample: Option<bool>,
}

impl Sampling {
    /// What the model in `folder` recommends, which may be nothing.
    pub fn of_folder(folder: &Path) -> Result<Self, LoadError> {
        files::read_json_or_default(folder, GENERATION_CONFIG_FILE)
    }

    /// Fills the gaps in these settings from `fallback`.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        let temperature = fallback.temperature_for(self.has_cuts());
        Self {
            temperature: self.temperature.or(temperature),
            top_p: self.top_p.or(fallback.top_p),
            top_k: self.top_k.or(fallback.top_k),
            min_p: self.min_p.or(fallback.min_p),
            repetition_penalty: self.repetition_penalty.or(fallback.repetition_penalty),
            max_new_tokens: self.max_new_tokens.or(fallback.max_new_tokens),
            do_sample: self.do_sample,
        }
    }

    /// The temperature that it gives a request with none. `has_cuts` says whether that request sets
    /// `top_p`, `top_k` or `min_p`, which `do_sample: false` must not cancel.
    pub fn temperature_for(self, has_cuts: bool) -> Option<f32> {
        let is_greedy = self.do_sample == Some(false) && !has_cuts;
        is_greedy.then_some(0.0).or(self.temperature)
    }

    /// Whether it has a setting that only affects sampling. Such a setting asks for sampling, since
    /// it would otherwise be ignored.
    fn has_cuts(self) -> bool {
        self.top_p.is_some() || self.top_k.is_some() || self.min_p.is_some()
    }

    /// The temperature where the default is greedy.
    pub fn temperature_or_greedy(self) -> f32 {
        (self.temperature).unwrap_or(if self.has_cuts() { 1.0 } else { 0.0 })
    }

    /// Writes these settings into `request`, and the model's where these have none. The request
    /// keeps a value that neither has.
    pub fn apply(self, model: Self, request: &mut Request) -> Result<(), RequestError> {
        let set = |field: &mut f32, param, range: [f32; 2], own: Option<f32>, usual| {
            let [least, most] = range;
            match (own, usual) {
                (None, Some(value)) if !(least..=most).contains(&value) => {
                    let message = format!(
                        "is {value} in the model's own settings, but must be from {least} to \
                         {most}; set it in the request"
                    );
                    return Err(RequestError::Invalid { param, message });
                }
                _ => *field = own.or(usual).unwrap_or(*field),
            }
            Ok(())
        };
        let Request {
            temperature,
            top_p,
            logits_processors: processors,
            ..
        } = request;
        let (own, usual) = (self.temperature, self.or(model).temperature);
        set(temperature, "temperature", [0.0, 2.0], own, usual)?;
        set(top_p, "top_p", [0.0, 1.0], self.top_p, model.top_p)?;
        let (own, usual) = (self.min_p, model.min_p);
        set(&mut processors.min_p, "min_p", [0.0, 1.0], own, usual)?;
        let (own, usual) = (self.repetition_penalty, model.repetition_penalty);
        let penalty = &mut processors.repetition_penalty;
        set(penalty, "repetition_penalty", [0.01, 2.0], own, usual)?;
        if let Some(top_k) = self.top_k.or(model.top_k) {
            processors.top_k = top_k.try_into().unwrap_or(0);
        }
        Ok(())
    }

    /// `limit`, or `max_new_tokens` if that is less.
    pub fn shorten(self, limit: usize) -> usize {
        (self.max_new_tokens).map_or(limit, |most| most.clamp(1, limit.max(1)))
    }
}
