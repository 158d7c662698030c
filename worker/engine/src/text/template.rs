//! Renders a chat as transformers does.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;
use warmset_inference::excerpt;

use super::Chat;
use crate::{Message, RequestError};

const NAME: &str = "chat template";

/// Instructions that one rendering may run: far above any real template, but an end to a loop.
const FUEL: u64 = 10_000_000;

/// A template may repeat a request's text, so what it writes has a limit of its own.
const MAX_RENDERED_BYTES: usize = 32 << 20;

/// Arguments of transformers' `apply_chat_template` that never reach a template as variables.
const NOT_VARIABLES: [&str; 3] = ["chat_template", "continue_final_message", "tokenize"];

#[derive(Clone)]
pub(super) struct ChatTemplate {
    source: Option<String>,
    named_tokens: BTreeMap<String, String>,
    /// Or why there is none. Text completions work either way.
    environment: Result<Environment<'static>, String>,
}

impl ChatTemplate {
    pub(super) fn new(source: Option<String>, named_tokens: BTreeMap<String, String>) -> Self {
        let environment = match &source {
            Some(source) => compile(source, named_tokens.clone())
                .map_err(|error| format!("the model's chat template cannot be read: {error}")),
            None => Err(
                "the model has no chat template; choose an instruction-tuned model, or \
                         ask for a text completion"
                    .into(),
            ),
        };
        Self {
            source,
            named_tokens,
            environment,
        }
    }

    /// This template with whatever of it the arguments replace. `None` if that changes nothing.
    pub(super) fn overridden(
        &self,
        source: Option<String>,
        named_tokens: BTreeMap<String, String>,
    ) -> Option<Self> {
        let source = source.or_else(|| self.source.clone());
        let mut all_tokens = self.named_tokens.clone();
        all_tokens.extend(named_tokens);
        (source != self.source || all_tokens != self.named_tokens)
            .then(|| Self::new(source, all_tokens))
    }

    pub(super) fn render(&self, chat: Chat) -> Result<String, RequestError> {
        let environment =
            (self.environment.as_ref()).map_err(|why| RequestError::NoTemplate(why.clone()))?;
        let fixed: [(&str, Value); 5] = [
            ("messages", chat.messages.into_iter().map(message).collect()),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
            ("strftime_now", strftime(chat.date)),
        ];
        let globals = environment.globals().map(|(name, _)| name);
        let names = fixed.iter().map(|&(name, _)| name);
        let mut reserved = names.chain(NOT_VARIABLES).chain(globals);
        if let Some(name) = reserved.find(|&name| chat.variables.contains_key(name)) {
            return Err(RequestError::Invalid {
                param: "chat_template_kwargs",
                message: format!(
                    "may not set {:?}, which is reserved; remove it",
                    excerpt(name)
                ),
            });
        }
        drop(reserved);
        let given = (chat.variables.into_iter()).map(|(name, value)| (name, from_json(value)));
        let fixed = fixed.map(|(name, value)| (name.to_owned(), value));
        let variables = Value::from_pairs(given.chain(fixed));
        let mut rendered = Rendered(Vec::new());
        environment
            .get_template(NAME)
            .and_then(|template| {
                template
                    .render_captured_to(variables, &mut rendered)
                    .map(drop)
            })
            .map_err(|error| {
                RequestError::Template(match (error.kind(), error.detail()) {
                    (ErrorKind::WriteFailure, _) => {
                        format!(
                            "they make a prompt of over {} MiB",
                            MAX_RENDERED_BYTES >> 20
                        )
                    }
                    (ErrorKind::OutOfFuel, _) => "they take too long to render".into(),
                    (_, Some(detail)) => detail.to_owned(),
                    (kind, None) => kind.to_string(),
                })
            })?;
        Ok(String::from_utf8(rendered.0).expect("a template writes whole strings"))
    }
}

struct Rendered(Vec<u8>);

impl Write for Rendered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RENDERED_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn message(message: Message) -> Value {
    let name = message.name.map(|name| ("name", name));
    let fields = [("role", message.role), ("content", message.content)];
    Value::from_pairs(fields.into_iter().chain(name))
}

fn from_json(json: Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => {
            (number.as_i128()).map_or_else(|| number.as_f64().into(), Value::from)
        }
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(from_json).collect(),
        Json::Object(fields) => {
            Value::from_pairs((fields.into_iter()).map(|(name, field)| (name, from_json(field))))
        }
    }
}

/// The function with which a template prints `date`, in UTC.
fn strftime(date: SystemTime) -> Value {
    Value::from_function(move |format: String| {
        jiff::Timestamp::try_from(date)
            .and_then(|date| {
                jiff::fmt::strtime::format(format, &date.to_zoned(jiff::tz::TimeZone::UTC))
            })
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    })
}

fn compile(
    source: &str,
    named_tokens: BTreeMap<String, String>,
) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_filter("tojson", to_json);
    for (name, token) in named_tokens {
        environment.add_global(name, token);
    }
    // Jinja reads any line ending as a newline.
    let source = without_generation_tags(&source.replace("\r\n", "\n"));
    environment.add_template_owned(NAME, source)?;
    Ok(environment)
}

/// transformers' `generation` block marks text for training, and renders what it holds.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split("%}").next().unwrap_or_default();
        match tag.trim_matches(['-', '+', ' ']) {
            name @ "generation" => piece.replacen(name, "if true", 1),
            name @ "endgeneration" => piece.replacen(name, "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

/// Unlike Jinja's own filter, transformers' does not escape text for HTML.
#[expect(clippy::needless_pass_by_value, reason = "a filter's signature")]
fn to_json(value: &Value, options: Kwargs) -> Result<Value, Error> {
    if let Some(text) = value.as_str() {
        return Ok(serde_json::Value::from(text).to_string().into());
    }
    minijinja::filters::tojson(
        value,
        options.get("indent")?,
        Kwargs::from_iter::<[(&str, Value); 0]>([]),
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn render(source: Option<&str>, content: &str) -> Result<String, String> {
        render_with(source, Message::new("user", content), json!({}))
    }

    fn render_with(source: Option<&str>, message: Message, given: Json) -> Result<String, String> {
        let tokens = BTreeMap::from([("bos_token".into(), "<s>".into())]);
        let chat = Chat {
            messages: vec![message],
            variables: serde_json::from_value(given).unwrap(),
            date: SystemTime::UNIX_EPOCH + Duration::from_secs(951_868_799),
        };
        let template = ChatTemplate::new(source.map(str::to_owned), tokens);
        template.render(chat).map_err(|error| error.to_string())
    }

    #[test]
    fn the_date_is_the_one_that_the_caller_gives() {
        let source = "{% macro today() %}{{ strftime_now('%d %b %Y %H:%M') }}{% endmacro %}\
                      {% if strftime_now is defined %}{{ today() }}{% endif %}";
        assert_eq!(render(Some(source), "").unwrap(), "29 Feb 2000 23:59");
    }

    #[test]
    fn a_messages_name_and_the_requests_variables_reach_the_template() {
        let source =
            "{{ messages[0].name }}{% if enable_thinking is false %} {{ a.b[1] + 1 }}{% endif %}";
        let message = Message {
            name: Some("p1".into()),
            ..Message::new("user", "")
        };
        let given = json!({"enable_thinking": false, "a": {"b": [null, 2]}});
        assert_eq!(render_with(Some(source), message, given).unwrap(), "p1 3");
    }

    #[test]
    fn a_variable_cannot_replace_one_that_is_reserved() {
        for name in ["messages", "bos_token", "raise_exception", "chat_template"] {
            let refused = render_with(Some(""), Message::new("user", ""), json!({name: 1}));
            assert!(refused.unwrap_err().contains(name));
        }
    }

    #[test]
    fn blocks_are_trimmed_and_python_methods_work() {
        let source = "{{ bos_token }}{% for m in messages %}\r\n  {% if tools is none %}\r\n\
                      {{ m.role.upper() }}:{{ m['content'].strip() }}\r\n  {% endif %}\r\n{% endfor %}";
        assert_eq!(render(Some(source), " hi ").unwrap(), "<s>USER:hi\n");
    }

    #[test]
    fn transformers_own_tag_and_filter_work() {
        let source = "{%- generation %}{{ messages[0].content | tojson(ensure_ascii=False) }}\
                      {% endgeneration -%} {{ [1, 2] | tojson }}";
        assert_eq!(render(Some(source), "<é>\n").unwrap(), r#""<é>\n"[1, 2]"#);
    }

    #[test]
    fn a_message_is_neither_evaluated_nor_escaped() {
        let content = "{{ 7 * 7 }} <b> & {% raw %}";
        assert_eq!(
            render(Some("{{ messages[0].content }}"), content).unwrap(),
            content
        );
    }

    #[test]
    fn a_template_that_cannot_render_says_why() {
        let endless =
            "{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}";
        for (source, cause) in [
            (None, "no chat template"),
            (Some("{% if %}"), "cannot be read"),
            (
                Some("{{ raise_exception('roles must alternate') }}"),
                "roles must alternate",
            ),
            (Some(endless), "too long"),
            (
                Some("{% for a in range(99) %}{{ 'a' * 999999 }}{% endfor %}"),
                "over 32 MiB",
            ),
        ] {
            let message = render(source, "hi").unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
