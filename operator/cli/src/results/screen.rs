//! Puts answers in prompt order, as they come from a feed and from the status.
//!
//! Printed text cannot be taken back. If a new attempt repeats the text of an earlier one, printing
//! continues where it stopped. If it differs, printing restarts at the first answer that differs.

use std::collections::BTreeMap;

use serde_json::json;
use warmset_core::PromptResult;

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    Text(String),
    Note(String),
}

enum Answer {
    Partial(String),
    Whole(String),
    /// It failed, or the job ended without it.
    Absent,
}

#[derive(Default)]
pub struct Screen {
    prompts: u64,
    known: BTreeMap<u64, Answer>,
    /// The answers that have been printed to their ends.
    closed: Vec<String>,
    /// The printed part of the next answer.
    open: Option<String>,
    output: Vec<Output>,
}

impl Screen {
    pub fn new(prompts: usize) -> Self {
        Self {
            prompts: prompts as u64,
            ..Self::default()
        }
    }

    /// What is to be printed now.
    pub fn take(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.output)
    }

    /// A new feed starts each answer from its beginning.
    pub fn begin_attempt(&mut self) {
        self.known.clear();
    }

    pub fn push(&mut self, index: u64, more: &str, is_last: bool) {
        let text = match self.known.remove(&index) {
            None => more.to_owned(),
            Some(Answer::Partial(text)) => text + more,
            Some(ended) => return self.record(index, ended),
        };
        self.record(
            index,
            if is_last {
                Answer::Whole(text)
            } else {
                Answer::Partial(text)
            },
        );
    }

    /// Adds the answers that are in the job's status.
    pub fn add_results(&mut self, results: &[PromptResult]) {
        for result in results {
            let answer = match (text_of(result), self.known.remove(&result.index)) {
                (None, _) => Answer::Absent,
                // The feed carried more of the answer than the status could hold.
                (Some(cut), Some(Answer::Partial(fed) | Answer::Whole(fed)))
                    if result.truncated && fed.starts_with(&cut) =>
                {
                    Answer::Whole(fed)
                }
                (Some(text), _) => Answer::Whole(text),
            };
            self.record(result.index, answer);
        }
    }

    /// Adds the job's final answers.
    pub fn end(&mut self, results: &[PromptResult]) {
        let answered = |index| {
            results
                .iter()
                .any(|it| it.index == index && it.error.is_none())
        };
        let mut printed = (0..).zip(self.closed.iter().chain(&self.open));
        let has_lost_text = printed.any(|(index, text)| !text.is_empty() && !answered(index));
        // The feed's text for a later prompt must not come out behind a final answer.
        let is_cut = |index| results.iter().any(|it| it.index == index && it.truncated);
        self.known.retain(|&index, _| is_cut(index));
        self.known.extend(
            (0..self.prompts)
                .filter(|&it| !answered(it))
                .map(|it| (it, Answer::Absent)),
        );
        self.add_results(results);
        self.advance();
        if has_lost_text {
            let note = "some of the text above is not among the job's answers";
            self.output.push(Output::Note(note.to_owned()));
        }
    }

    fn record(&mut self, index: u64, answer: Answer) {
        let position = usize::try_from(index).unwrap_or(usize::MAX);
        let is_open = position == self.closed.len();
        let printed = (self.closed.get(position)).or(self.open.as_ref().filter(|_| is_open));
        let agrees = printed.is_none_or(|printed| match &answer {
            Answer::Absent => true,
            Answer::Whole(text) | Answer::Partial(text) if is_open && text.starts_with(printed) => {
                true
            }
            Answer::Whole(text) => text == printed,
            Answer::Partial(text) => printed.starts_with(text),
        });
        if !agrees {
            self.close();
            self.closed.truncate(position);
            let note = format!(
                "a later attempt gave a different answer, so the answers start again at prompt {index}"
            );
            self.output.push(Output::Note(note));
        }
        self.known.insert(index, answer);
        self.advance();
    }

    fn advance(&mut self) {
        while let Some(answer) = self.known.get(&(self.closed.len() as u64)) {
            if let Answer::Partial(text) | Answer::Whole(text) = answer {
                if self.open.is_none() && self.prompts > 1 {
                    self.output
                        .push(Output::Text(format!("[{}] ", self.closed.len())));
                }
                let open = self.open.get_or_insert_default();
                if let Some(new) = text.strip_prefix(open.as_str()) {
                    open.push_str(new);
                    self.output.push(Output::Text(new.to_owned()));
                }
            }
            if matches!(answer, Answer::Partial(_)) {
                return;
            }
            self.close();
        }
    }

    fn close(&mut self) {
        let open = self.open.take();
        if open.as_ref().is_some_and(|text| !text.ends_with('\n')) {
            self.output.push(Output::Text("\n".to_owned()));
        }
        self.closed.push(open.unwrap_or_default());
    }
}

/// An answer that is not text is shown as JSON.
fn text_of(result: &PromptResult) -> Option<String> {
    match &result.text {
        _ if result.error.is_some() => None,
        Some(text) => Some(text.clone()),
        None if result.embedding.is_empty() => Some(json!(result).to_string()),
        None => Some(json!(result.embedding).to_string()),
    }
}

#[cfg(test)]
mod tests {
    use warmset_core::{Failure, FinishReason, Reason};

    use super::*;

    fn answer(index: u64, text: &str) -> PromptResult {
        PromptResult::answered(index, text.to_owned(), FinishReason::Stop)
    }

    /// With a note's last word in angle brackets.
    fn printed(screen: &mut Screen) -> String {
        let words = screen.take().into_iter().map(|output| match output {
            Output::Text(text) => text,
            Output::Note(note) => format!("<{}>", note.rsplit(' ').next().unwrap()),
        });
        words.collect()
    }

    #[test]
    fn a_lone_answer_is_bare_and_the_status_adds_what_the_feed_missed() {
        let mut screen = Screen::new(1);
        screen.push(0, "Par", false);
        assert_eq!(printed(&mut screen), "Par");
        screen.end(&[answer(0, "Paris")]);
        assert_eq!(printed(&mut screen), "is\n");
    }

    #[test]
    fn a_later_answer_waits_for_its_turn() {
        let mut screen = Screen::new(3);
        screen.push(1, "Rome", true);
        screen.push(2, "Os", false);
        screen.push(0, "Par", false);
        assert_eq!(printed(&mut screen), "[0] Par");
        screen.push(0, "is", true);
        assert_eq!(printed(&mut screen), "is\n[1] Rome\n[2] Os");
        screen.end(&[answer(0, "Paris"), answer(1, "Rome"), answer(2, "Oslo")]);
        assert_eq!(printed(&mut screen), "lo\n");
    }

    #[test]
    fn an_attempt_that_repeats_the_text_goes_on_unseen() {
        let mut screen = Screen::new(2);
        screen.push(0, "Paris", true);
        screen.push(1, "Ro", false);
        screen.take();
        screen.begin_attempt();
        for (index, text, is_last) in [
            (1, "R", false),
            (0, "Pa", false),
            (1, "om", false),
            (0, "ris", true),
        ] {
            screen.push(index, text, is_last);
        }
        assert_eq!(printed(&mut screen), "m");
    }

    #[test]
    fn an_attempt_that_differs_starts_again_from_the_first_answer_that_does() {
        let finals = [
            answer(0, "Paris"),
            answer(1, "Rome, Italy"),
            answer(2, "Bergen"),
        ];
        let started = || {
            let mut screen = Screen::new(3);
            screen.push(0, "Paris", true);
            screen.push(1, "Rome", true);
            screen.push(2, "Os", false);
            screen.take();
            screen
        };
        let again = "\n<1>[1] Rome, Italy\n[2] Bergen\n";

        let mut fed = started();
        fed.begin_attempt();
        fed.add_results(&finals[..1]);
        fed.push(1, "Rome,", false);
        fed.end(&finals);
        assert_eq!(printed(&mut fed), again);

        let mut unfed = started();
        unfed.end(&finals);
        assert_eq!(printed(&mut unfed), again);
    }

    #[test]
    fn a_job_that_ends_short_prints_what_it_kept_and_disowns_the_rest() {
        let mut screen = Screen::new(4);
        screen.push(0, "Par", false);
        screen.push(3, "Unseen", true);
        let failed = PromptResult::failed(1, Failure::new(Reason::PromptTooLong, ""));
        screen.end(&[failed, answer(2, "Oslo\n")]);
        assert_eq!(printed(&mut screen), "[0] Par\n[2] Oslo\n<answers>");
    }

    #[test]
    fn an_answer_that_the_status_cut_stays_as_long_as_it_was_fed() {
        let mut screen = Screen::new(1);
        screen.push(0, "Paris", true);
        let mut cut = answer(0, "Pa");
        cut.truncated = true;
        screen.end(&[cut]);
        assert_eq!(printed(&mut screen), "Paris\n");
    }

    #[test]
    fn an_embedding_is_a_json_list() {
        let mut screen = Screen::new(1);
        screen.end(&[PromptResult::embedded(0, &[0.5, -1.0])]);
        assert_eq!(printed(&mut screen), "[0.5,-1.0]\n");
    }
}
