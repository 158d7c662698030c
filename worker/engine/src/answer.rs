//! One choice of a request, while it is being answered.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use warmset_grammar::{Constraint, Grammar, Stuck};

use crate::finished::{Draft, Drafts, End};
use crate::intake::Generation;
use crate::logits_processors::{Counts, LogitEdits, Masks};
use crate::sampling::{self, Draw};
use crate::schedule::Sequence;
use crate::text::{Codec, Stops, TokenBytes, Transcript};
use crate::{Candidate, Finished, Prompt, Request, TokenLogprobs};

/// Large and odd, so that no choice repeats an answer of a request with a nearby seed.
const SEED_STRIDE: u64 = 0xd134_2543_de82_ef95;

/// Most answers end long before they must, so memory is set aside for no more tokens than this.
const EXPECTED_ANSWER_TOKENS: usize = 4096;

/// What the choices of one request have in common.
struct Shared {
    id: u64,
    request: Request,
    stops: Stops,
    /// A choice that cannot follow its format fails the request, so the others need not go on.
    is_stuck: AtomicBool,
    ended: Mutex<Vec<Option<Draft>>>,
}

pub(crate) struct Answer {
    shared: Arc<Shared>,
    choice: usize,
    seed: u64,
    max_tokens: usize,
    time_left: Duration,
    /// The first token whose log-probability is still wanted, or the prompt's end.
    unscored: usize,
    /// Only for a request with logits processors.
    counts: Option<Counts>,
    /// Only for a request with a format.
    constraint: Option<Constraint>,
    draft: Draft,
}

impl Answer {
    /// One for each choice that the request asks for.
    pub(crate) fn all(
        id: u64,
        generation: Generation,
        grammar: Option<Arc<Grammar>>,
        time_limit: Duration,
        codec: &Codec,
    ) -> impl Iterator<Item = Self> {
        let Generation {
            request,
            prompt,
            is_chat,
            max_tokens,
            ..
        } = generation;
        let seed = request.seed.unwrap_or_else(rand::random);
        let shared = Arc::new(Shared {
            id,
            stops: Stops::new(&request.stop, codec),
            is_stuck: AtomicBool::new(false),
            ended: Mutex::new((0..request.choices).map(|_| None).collect()),
            request,
        });
        (0..shared.request.choices).map(move |choice| {
            let expected_tokens = max_tokens.min(EXPECTED_ANSWER_TOKENS);
            let mut tokens = Vec::with_capacity(prompt.len() + expected_tokens);
            tokens.extend(&prompt);
            let score_from = shared.request.score_from.filter(|_| choice == 0);
            Self {
                shared: shared.clone(),
                choice,
                seed: seed ^ (choice as u64).wrapping_mul(SEED_STRIDE),
                max_tokens,
                time_left: time_limit,
                unscored: score_from.map_or(prompt.len(), |from| from.clamp(1, prompt.len())),
                counts: Counts::new(&shared.request.logits_processors, &prompt, expected_tokens),
                constraint: (grammar.as_ref())
                    .map(|it| Constraint::new(it, shared.request.choices)),
                draft: Draft {
                    tokens,
                    prompt_tokens: prompt.len(),
                    transcript: if is_chat {
                        Transcript::after(&prompt)
                    } else {
                        Transcript::continuing(&prompt, codec)
                    },
                    prompt_logprobs: Vec::new(),
                    logprobs: Vec::new(),
                    end: None,
                },
            }
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.shared.id
    }

    pub(crate) fn wants_logits(&self) -> bool {
        self.is_scoring() || self.shared.request.top_logprobs.is_some() || self.processes_on_host()
    }

    /// Log-probabilities are the model's own, so the device must leave these logits as they are.
    fn processes_on_host(&self) -> bool {
        let request = &self.shared.request;
        (self.counts.is_some() || self.constraint.is_some())
            && (request.top_logprobs.is_some() || request.score_from.is_some())
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.draft.end.is_some()
    }

    fn is_scoring(&self) -> bool {
        self.unscored < self.draft.prompt_tokens
    }

    /// Adds the tokens that its format allows at `output`, for the device to draw among.
    pub(crate) fn mask(&mut self, output: usize, masks: &mut Masks) {
        if !self.processes_on_host() {
            self.list_allowed(output, masks);
        }
    }

    fn list_allowed(&mut self, output: usize, masks: &mut Masks) {
        let Some(constraint) = &mut self.constraint else {
            return;
        };
        let push = |words: &[u32]| masks.push(output, words);
        if self.shared.is_stuck.load(Relaxed) || constraint.mask(self.draft.answer(), push).is_err()
        {
            self.draft.end = Some(self.give_up());
        }
    }

    fn give_up(&self) -> End {
        self.shared.is_stuck.store(true, Relaxed);
        End::Stuck
    }

    /// Takes its next output: the token that the device drew, and the logits if it wants them.
    pub(crate) fn push(
        &mut self,
        drawn: u32,
        logits: Option<Vec<f32>>,
        codec: &Codec,
        token_bytes: &mut TokenBytes,
    ) {
        if self.is_scoring() {
            let token = self.draft.tokens[self.unscored];
            let alternatives = self.shared.request.top_logprobs.unwrap_or(0);
            let scored = logits.map(|logits| logprobs(logits, token, alternatives));
            self.draft.prompt_logprobs.extend(scored);
            self.unscored += 1;
        } else if self.max_tokens == 0 {
            self.draft.end = Some(End::Length);
        } else {
            self.extend(drawn, logits, codec, token_bytes);
        }
    }

    /// Adds the drawn token, or draws another if its logits are processed on the host.
    fn extend(
        &mut self,
        drawn: u32,
        logits: Option<Vec<f32>>,
        codec: &Codec,
        token_bytes: &mut TokenBytes,
    ) {
        let processed = (logits.as_deref()).and_then(|logits| self.draw_on_host(logits));
        if self.is_finished() {
            return;
        }
        let token = processed.unwrap_or(drawn);
        let format_end = self.follow_format(token, codec);
        let (request, draft) = (&self.shared.request, &mut self.draft);
        if let (Some(logits), Some(alternatives)) = (logits, request.top_logprobs) {
            draft.logprobs.push(logprobs(logits, token, alternatives));
        }
        draft.tokens.push(token);
        if let Some(counts) = &mut self.counts {
            counts.add(token);
        }
        draft.end = if format_end.is_some() {
            format_end
        } else if !request.ignore_eos && codec.is_end(token) {
            Some(End::Token)
        } else if token_bytes.may_end(token, &self.shared.stops, codec)
            && (draft.transcript).reaches_stop(&draft.tokens, &self.shared.stops, codec)
        {
            Some(End::StopString)
        } else {
            (draft.answer_tokens() == self.max_tokens).then_some(End::Length)
        };
    }

    /// Moves on in its format, if it has one, and says whether that ends the answer.
    fn follow_format(&mut self, token: u32, codec: &Codec) -> Option<End> {
        let constraint = self.constraint.as_mut()?;
        if codec.is_end(token) {
            return Some(End::Token);
        }
        match constraint.take(self.draft.answer(), token) {
            Ok(is_whole) => is_whole.then_some(End::Whole),
            Err(Stuck) => Some(self.give_up()),
        }
    }

    fn draw_on_host(&mut self, logits: &[f32]) -> Option<u32> {
        if !self.processes_on_host() {
            return None;
        }
        let (mut logit_edits, mut logits) = (LogitEdits::default(), logits.to_vec());
        self.list_allowed(0, &mut logit_edits.masks);
        if let Some(counts) = &self.counts {
            let request = &self.shared.request;
            logit_edits.push(0, &request.logits_processors, counts, request.temperature);
        }
        logit_edits.apply(0, &mut logits);
        Some(self.next_draw().token(&logits)).filter(|&token| token != sampling::NO_TOKEN)
    }

    /// What a request's first choice has added to its text since the last call.
    pub(crate) fn preview(&mut self, codec: &Codec) -> &str {
        if self.choice > 0 {
            return "";
        }
        let draft = &mut self.draft;
        (draft.transcript).preview(&draft.tokens, &self.shared.stops, codec)
    }

    /// Counts the time of a step that it was in.
    pub(crate) fn spend(&mut self, time: Duration) {
        self.time_left = self.time_left.saturating_sub(time);
        if self.time_left.is_zero() {
            self.draft.end.get_or_insert(End::TimeLimit);
        }
    }

    /// The whole request, if this is the last of its choices to end.
    pub(crate) fn finish(self, codec: &Arc<Codec>) -> Option<Finished> {
        let mut ended = (self.shared.ended.lock()).unwrap_or_else(PoisonError::into_inner);
        ended[self.choice] = Some(self.draft);
        if ended.iter().any(Option::is_none) {
            return None;
        }
        let mut drafts = ended.drain(..).flatten();
        let request = &self.shared.request;
        Some(Finished::drafted(Drafts {
            id: self.shared.id,
            first: drafts.next()?,
            further: drafts.collect(),
            echoes: request.echo,
            prompt: match &request.prompt {
                Prompt::Text(text) => Some(text.clone()),
                Prompt::Chat(_) | Prompt::Tokens(_) => None,
            },
            codec: Arc::clone(codec),
        }))
    }
}

fn logprobs(mut logits: Vec<f32>, chosen: u32, alternatives: usize) -> TokenLogprobs {
    sampling::log_softmax(&mut logits);
    let candidate = |id: u32| Candidate {
        id,
        bytes: Box::default(),
        logprob: logits[id as usize],
    };
    let top = sampling::likeliest(&logits, alternatives);
    TokenLogprobs {
        chosen: candidate(chosen),
        top: top.into_iter().map(candidate).collect(),
    }
}

impl Sequence for Answer {
    fn tokens(&self) -> &[u32] {
        &self.draft.tokens
    }

    fn expected_tokens(&self) -> usize {
        self.draft.tokens.capacity()
    }

    fn first_output(&self) -> usize {
        self.unscored + self.draft.answer_tokens() - 1
    }

    fn next_draw(&self) -> Draw {
        let Request {
            temperature, top_p, ..
        } = self.shared.request;
        Draw::new(temperature, top_p, self.seed, self.draft.answer_tokens())
    }

    fn list_logit_edits(&self, output: usize, logit_edits: &mut LogitEdits) {
        if let (Some(counts), false) = (&self.counts, self.processes_on_host()) {
            let request = &self.shared.request;
            logit_edits.push(
                output,
                &request.logits_processors,
                counts,
                request.temperature,
            );
        }
    }
}
