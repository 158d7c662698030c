//! Renders a chat as transformers does.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use crate::{Message, RequestError};

const NAME: &str = "chat template";

/// Instructions that one rendering may run: far above any real template, but an end to a loop.
const FUEL: u64 = 10_000_000;

/// A template, or why there is none. Text completions work either way.
pub(super) struct ChatTemplate(Result<Environment<'static>, String>);

impl ChatTemplate {
    pub(super) fn new(source: Option<String>, named_tokens: BTreeMap<String, String>) -> Self {
        Self(match source {
            Some(source) => compile(&source, named_tokens)
                .map_err(|error| format!("the model's chat template cannot be read: {error}")),
            None => Err(
                "the model has no chat template; choose an instruction-tuned model, or \
                         ask for a text completion"
                    .into(),
            ),
        })
    }

    pub(super) fn render(&self, messages: &[Message]) -> Result<String, RequestError> {
        let environment = self
            .0
            .as_ref()
            .map_err(|why| RequestError::NoTemplate(why.clone()))?;
        let message =
            |m: &Message| context! { role => m.role.as_str(), content => m.content.as_str() };
        let variables = context! {
            messages => messages.iter().map(message).collect::<Value>(),
            add_generation_prompt => true,
            tools => (),
            documents => (),
        };
        environment
            .get_template(NAME)
            .and_then(|template| template.render(variables))
            .map_err(|error| {
                let why = error
                    .detail()
                    .map_or(error.kind().to_string(), str::to_owned);
                RequestError::Template(why)
            })
    }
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
    environment.add_function("strftime_now", |format: String| {
        let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
        jiff::fmt::strtime::format(format, &now)
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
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
    use super::*;

    fn render(source: Option<&str>, content: &str) -> Result<String, String> {
        let tokens = BTreeMap::from([("bos_token".into(), "<s>".into())]);
        let message = Message {
            role: "user".into(),
            content: content.into(),
        };
        let template = ChatTemplate::new(source.map(str::to_owned), tokens);
        template
            .render(&[message])
            .map_err(|error| error.to_string())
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
            (Some(endless), "fuel"),
        ] {
            let message = render(source, "hi").unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
