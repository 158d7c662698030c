//! Why one line gets no answer.

use warmset_engine::RequestError;

#[derive(Debug)]
pub enum Rejection {
    /// The line is not a request. It is reported in `error`, with no `response`.
    Line { code: &'static str, message: String },
    /// The endpoint refuses the request's body. It is reported as a reply with status 400.
    Body {
        code: &'static str,
        param: Option<String>,
        message: String,
    },
}

impl Rejection {
    pub fn line(code: &'static str, message: impl Into<String>) -> Self {
        Self::Line {
            code,
            message: message.into(),
        }
    }

    /// `complaint` continues a sentence that starts with the parameter's name.
    pub fn param(code: &'static str, param: String, complaint: &str) -> Self {
        Self::Body {
            code,
            message: format!("'{param}' {complaint}"),
            param: Some(param),
        }
    }
}

impl From<RequestError> for Rejection {
    fn from(error: RequestError) -> Self {
        let (code, param) = match &error {
            RequestError::PromptTooLong { .. } | RequestError::PromptTooLarge { .. } => {
                ("context_length_exceeded", None)
            }
            RequestError::Invalid { param, .. } => ("invalid_value", Some((*param).to_owned())),
            RequestError::NoTemplate(_) | RequestError::Template(_) => {
                ("invalid_value", Some("messages".to_owned()))
            }
        };
        Self::Body {
            code,
            param,
            message: error.to_string(),
        }
    }
}
