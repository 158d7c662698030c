//! Makes a line of the input into a request to a server.

mod api;
mod defaults;
pub mod media_fields;
mod refusals;
mod spelling;
#[cfg(test)]
mod tests;
mod tools;

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Map, Value, json};
use warmset_core::Runtime;
use warmset_openai::{Envelope, Rejection};

pub use self::api::Api;
use super::adapter::ADAPTER_NAME;
use super::launch::{Launch, SERVED_NAME};
use crate::task::RequestOptions;

pub type Body = Map<String, Value>;

/// Its body is kept as text, because a tree of small values takes dozens of times as much memory.
#[derive(Clone)]
pub struct Request {
    pub api: Api,
    pub body: Bytes,
    /// The same body with a request for server-sent events, if the answer is to be streamed.
    pub streaming_body: Option<Bytes>,
    pub time_limit: Duration,
    /// Whether the body names files, which must be put into it before it is sent.
    pub names_files: bool,
    pub wants: Wants,
    /// Whether its token limit is a default, and so no reason to refuse it.
    has_default_limit: bool,
}

/// What a request asks of its response, where the response does not show it.
#[derive(Clone, Copy, Default)]
pub struct Wants {
    pub no_tokens: bool,
    pub prompt_logprobs: bool,
    /// An inline result has only a text, so the reasoning goes in it, as on the built-in engine.
    pub reasoning_in_text: bool,
}

impl Request {
    /// A request's own values win over the job's, and the job's over the model's. Fields that the
    /// worker does not know are left for the server to judge.
    pub fn new(
        line: Envelope,
        options: &RequestOptions,
        launch: &Launch,
    ) -> Result<Self, Rejection> {
        let (url, body) = line.into_request()?;
        let (api, mut body) = (Api::find(options.workload, &url)?, body?);
        // A null means the same as no field, and the worker decides whether to stream.
        body.retain(|name, it| !it.is_null() && !matches!(&**name, "stream" | "stream_options"));
        spelling::rename(api, &mut body);
        let mut has_default_limit = false;
        if api.generates_text() {
            defaults::add_from_job(api, &mut body, &options.parameters);
            has_default_limit = defaults::add_from_model(api, &mut body, options, launch);
            spelling::simplify(api, &mut body, &launch.runtime);
        }
        refusals::check(api, &body, launch)?;
        tools::adapt(&mut body, launch)?;
        rename_roles(&mut body, &launch.runtime);
        body.extend(match api {
            Api::Responses => Some(("store".into(), json!(false))),
            // A URL would point into the pod.
            Api::Images => Some(("response_format".into(), json!("b64_json"))),
            _ => None,
        });
        let names_files = !media_fields::with_files(&mut body)?.is_empty();
        let mut body = Value::Object(body);
        let wants = Wants {
            no_tokens: body["max_tokens"] == 0,
            prompt_logprobs: !body["prompt_logprobs"].is_null(),
            reasoning_in_text: options.is_inline
                && launch.parsers.reasoning.is_some()
                && (body["response_format"]["type"].as_str()).is_none_or(|it| it == "text"),
        };
        body["model"] = json!((launch.adapter.as_ref()).map_or(SERVED_NAME, |_| ADAPTER_NAME));
        Ok(Self {
            time_limit: options.time_limit.unwrap_or(Duration::MAX),
            names_files,
            wants,
            has_default_limit,
            ..Self::encode(api, body, api.generates_text() && options.is_inline)
        })
    }

    /// The cheapest request to `api`, if it has a cheap one.
    pub fn probe(api: Api) -> Option<Self> {
        let mut body = api.probe_body()?;
        body["model"] = json!(SERVED_NAME);
        Some(Self::encode(api, body, false))
    }

    /// The request that runs to the end of the context, if its token limit was only a default.
    pub fn without_default_limit(&self) -> Option<Self> {
        let mut body = self.has_default_limit.then(|| self.parsed_body())?;
        body.shift_remove(self.api.limit_field());
        Some(Self {
            time_limit: self.time_limit,
            wants: self.wants,
            ..Self::encode(self.api, body.into(), self.streaming_body.is_some())
        })
    }

    pub fn parsed_body(&self) -> Body {
        serde_json::from_slice(&self.body).expect("it was encoded from an object")
    }

    fn encode(api: Api, mut body: Value, is_streamed: bool) -> Self {
        Self {
            api,
            body: body.to_string().into(),
            streaming_body: is_streamed.then(|| {
                body["stream"] = json!(true);
                body["stream_options"] = json!({"include_usage": true});
                body.to_string().into()
            }),
            time_limit: Duration::MAX,
            names_files: false,
            wants: Wants::default(),
            has_default_limit: false,
        }
    }
}

/// Renames the roles that the server does not know.
fn rename_roles(body: &mut Body, runtime: &Runtime) {
    let lists = (body.iter_mut()).filter(|(name, _)| matches!(name.as_str(), "messages" | "input"));
    let messages = lists.filter_map(|(_, list)| list.as_array_mut()).flatten();
    for role in messages.filter_map(|message| message.get_mut("role")) {
        if let Some(alias) = role.as_str().and_then(|it| runtime.role_aliases.get(it)) {
            *role = json!(alias);
        }
    }
}
