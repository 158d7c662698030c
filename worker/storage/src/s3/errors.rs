//! Explains the errors of an S3 server, each with its fix.

use crate::Fault;
use crate::bucket::http::{ErrorReply, broken_connection, reply};
use crate::tls;

const CHECK_SERVER: &str = "check the server, the network and AWS_ENDPOINT_URL";
const CHECK_KEYS: &str = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the role, and that \
                          they may list, read, write and delete there";

pub const NO_CREDENTIALS: &str = "there are no S3 credentials; set AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY (for a job, in the Secret that spec.secretName names), or use a service \
    account that has a role";

pub fn of_request(error: &object_store::Error) -> Fault {
    match (reply(error), broken_connection(error)) {
        (Some(reply), _) => of_reply(reply),
        (_, Some(cause)) if tls::is_untrusted(error) => Fault::Invalid(format!(
            "the S3 server is not trusted ({cause}); check AWS_ENDPOINT_URL, or name the server's \
             authority in SSL_CERT_FILE or the chart's caBundle"
        )),
        (_, Some(cause)) => Fault::Unavailable(format!(
            "the S3 server does not answer ({cause}); {CHECK_SERVER}"
        )),
        _ => Fault::Unavailable(format!("the reply is not an S3 server's; {CHECK_SERVER}")),
    }
}

fn of_reply(said: &ErrorReply) -> Fault {
    match (said.status, said.code.as_str()) {
        (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded" | "StorageFull") => {
            Fault::Full(said.to_string())
        }
        (_, "NoSuchBucket") => {
            Fault::Invalid("there is no such bucket; check its name and AWS_ENDPOINT_URL".into())
        }
        (404, _) => Fault::NotFound,
        (304 | 412, _) => Fault::Exists,
        (416, _) => Fault::Changed,
        (300..=399, _) | (_, "AuthorizationHeaderMalformed") => Fault::Invalid(format!(
            "the bucket is in another region ({said}); set AWS_REGION to the bucket's"
        )),
        (401 | 403, _) | (_, "AccessDenied" | "ExpiredToken" | "InvalidToken") => Fault::Denied(
            format!("the S3 server denies access ({said}); {CHECK_KEYS}"),
        ),
        (501, _) => {
            Fault::Invalid("the S3 server lacks a feature that the request needs (501)".into())
        }
        (200..=299 | 408 | 409 | 429 | 500.., _) | (_, "RequestTimeout") => Fault::Unavailable(
            format!("the S3 server fails ({said}); check its health and its free space"),
        ),
        _ => Fault::Invalid(format!(
            "the S3 server refuses the request ({said}); check AWS_ENDPOINT_URL, AWS_REGION and the keys"
        )),
    }
}

/// Why a role's credentials could not be had.
pub fn of_identity(error: &object_store::Error) -> Fault {
    let (cause, may_pass) = match (reply(error), broken_connection(error)) {
        (Some(reply), _) => (reply.to_string(), matches!(reply.status, 429 | 500..)),
        (_, Some(cause)) => (cause, true),
        _ => ("its token or the reply cannot be read".to_owned(), false),
    };
    let message = format!(
        "the cloud identity gives no credentials ({cause}); check the service account and its role"
    );
    if may_pass {
        Fault::Unavailable(message)
    } else {
        Fault::Denied(message)
    }
}

pub fn node_role_forbidden() -> Fault {
    Fault::Denied(
        "the job has no S3 credentials, and may not use the node's cloud role; put \
         AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the Secret that spec.secretName names \
         (or AWS_SKIP_SIGNATURE=true, for a public bucket), name a service account that has a role \
         in spec.serviceAccountName, or ask an admin to set the chart's s3.allowNodeRole"
            .into(),
    )
}

/// Why no client could be made. The library's words may quote a value.
pub fn of_settings(error: &object_store::Error) -> Fault {
    Fault::Invalid(
        if tls::is_untrusted(error) {
            "this system has no trusted certificates; install them, or set SSL_CERT_FILE"
        } else {
            "an AWS_* variable has a value that makes no sense for it; check them"
        }
        .into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_gives_its_fix_and_none_of_its_own_words() {
        for (status, code, fix) in [
            (403, "SignatureDoesNotMatch", "check AWS_ACCESS_KEY_ID"),
            (400, "ExpiredToken", "check AWS_ACCESS_KEY_ID"),
            (400, "AuthorizationHeaderMalformed", "set AWS_REGION"),
            (404, "NoSuchBucket", "no such bucket"),
            (403, "QuotaExceeded", "free some space"),
            (507, "XMinioStorageFull", "free some space"),
            (200, "AccessDenied", "check AWS_ACCESS_KEY_ID"),
            (200, "InternalError", "check its health"),
            (503, "SlowDown", "check its health"),
            (400, "token=hunter2", "refuses the request (400)"),
        ] {
            let reply = format!(
                "<Error><Code>{code}</Code>\
                 <CanonicalRequest>x-amz-security-token:hunter2</CanonicalRequest></Error>"
            );
            let error = object_store::Error::Generic {
                store: "S3",
                source: ErrorReply::new(status, &reply).into(),
            };
            let message = of_request(&error).to_string();
            assert!(
                message.contains(fix) && !message.contains("hunter2"),
                "{message}"
            );
        }
    }
}
