//! The log, on standard error: for people, or as one JSON object a line.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::panic;
use std::process::ExitCode;

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::util::SubscriberInitExt;

/// The keys that a JSON line has beside its event's own.
const ENVELOPE: [&str; 5] = ["timestamp", "level", "target", "span", "message"];

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Log {
    /// How the log is written.
    #[arg(long = "log-format", env = "WARMSET_LOG_FORMAT", global = true)]
    #[arg(value_enum, default_value_t)]
    format: Format,
    /// The least that is logged.
    #[arg(long = "log-level", env = "WARMSET_LOG_LEVEL", global = true)]
    #[arg(value_enum, default_value_t)]
    level: Level,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

impl Log {
    /// Call it once. A panic is then logged as any other error is.
    pub fn start(self) {
        self.dispatch(io::stderr, true).init();
        if matches!(self.format, Format::Json) {
            panic::set_hook(Box::new(move |panic| self.last_word(panic)));
        }
    }

    /// For a command that a person watches, whose text needs no times.
    pub fn start_for_command(self) {
        self.dispatch(io::stderr, false).init();
    }

    /// Logs the error that a program ends with, if there is one.
    pub fn exit(self, outcome: Result<(), impl Display>) -> ExitCode {
        let Err(error) = outcome else {
            return ExitCode::SUCCESS;
        };
        self.last_word(format_args!("{error:#}"));
        ExitCode::FAILURE
    }

    /// Says why the program cannot go on, in one line that no filter holds back.
    pub fn last_word(self, why: impl Display) {
        eprintln!("{}", self.error_line(&why.to_string()));
    }

    fn error_line(self, why: &str) -> String {
        // Users' files and other servers have a say in these words.
        let why = why.replace(char::is_control, " ");
        match self.format {
            Format::Text => format!("error: {why}"),
            Format::Json => {
                let now = Timestamp::now().to_string();
                json!({"timestamp": now, "level": "ERROR", "message": why}).to_string()
            }
        }
    }

    fn dispatch<W>(self, writer: W, has_times: bool) -> tracing::Dispatch
    where
        W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
    {
        let log = (tracing_subscriber::fmt().with_writer(writer))
            .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| self.filter()));
        if matches!(self.format, Format::Json) {
            return (log.json().flatten_event(true).with_span_list(false)).into();
        }
        let log = log.with_ansi(io::stderr().is_terminal()).with_target(false);
        if has_times {
            log.into()
        } else {
            log.without_time().into()
        }
    }

    /// Libraries never log below `info`, where they may quote what they send and receive.
    fn filter(self) -> EnvFilter {
        let ours = match self.level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
        };
        let theirs = ours.min(LevelFilter::INFO);
        EnvFilter::new(format!("{theirs},warmset={ours}"))
    }
}

/// What a line of either format says, for quoting to a person.
pub fn plain_line(line: &str) -> Cow<'_, str> {
    let object: Map<_, _> = serde_json::from_str(line).unwrap_or_default();
    let Some(Value::String(message)) = object.get("message") else {
        return line.into();
    };
    let fields = (object
        .iter()
        .filter(|(key, _)| !ENVELOPE.contains(&key.as_str())))
    .map(|(key, value)| format!(" {key}={value}"));
    let words: String = [message.clone()].into_iter().chain(fields).collect();
    words.into()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::sync::Arc;

    use super::*;

    fn logged(format: Format, level: Level) -> String {
        let (mut reader, writer) = io::pipe().unwrap();
        let dispatch = Log { format, level }.dispatch(Arc::new(writer), true);
        tracing::dispatcher::with_default(&dispatch, || {
            let _slot = tracing::info_span!("slot", number = 1).entered();
            tracing::debug!(target: "hyper", "a library's detail");
            tracing::debug!("our detail");
            tracing::warn!(task = "a", "two\nlines");
        });
        drop(dispatch);
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        text
    }

    #[test]
    fn an_event_is_one_json_object_that_can_be_quoted_plainly() {
        let text = logged(Format::Json, Level::Info);
        let event: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(text.lines().count(), 1);
        assert_eq!(event["level"], "WARN");
        assert_eq!(event["span"]["number"], 1);
        let time = event["timestamp"].as_str().unwrap();
        time.parse::<Timestamp>().unwrap();
        assert_eq!(plain_line(&text), "two\nlines task=\"a\"");
    }

    #[test]
    fn debug_shows_our_details_and_no_librarys() {
        let text = logged(Format::Text, Level::Debug);
        assert!(text.contains("our detail") && !text.contains("library"));
        assert_eq!(logged(Format::Text, Level::Error), "");
    }

    #[test]
    fn a_last_word_is_one_readable_line_in_either_format() {
        let quoted = |format| {
            let level = Level::Error;
            plain_line(&Log { format, level }.error_line("no\n\"GPU\"")).into_owned()
        };
        assert_eq!(quoted(Format::Text), "error: no \"GPU\"");
        assert_eq!(quoted(Format::Json), "no \"GPU\"");
        for other in ["{\"message\": \"cut o", "{\"message\": 1}", "7"] {
            assert_eq!(plain_line(other), other);
        }
    }
}
