//! Decides whether a redirect stays on the handler's server.
//!
//! A redirect never changes where the sidecar connects to. It is followed only by requesting another path there.

use http::{HeaderValue, Uri};
use queueside_config::PushUrl;
use url::{Position, Url};

/// Resolves the `Location` of redirects from one server.
pub struct RedirectResolver {
    /// The server's URL as the application sees it, which `push.headers` can change.
    public_url: Url,
    push_url: PushUrl,
}

impl RedirectResolver {
    /// `scheme` and `host` are those that the requests to `push_url` announce.
    pub fn new(push_url: &PushUrl, scheme: &str, host: &str) -> Result<Self, url::ParseError> {
        Ok(Self {
            public_url: Url::parse(&format!("{scheme}://{host}"))?,
            push_url: push_url.clone(),
        })
    }

    /// Returns the path and query of `location`, if that is on the same server. `path` was requested.
    pub fn resolve_path(&self, path: &Uri, location: &HeaderValue) -> Option<Uri> {
        let requested_url = format!("{}{path}", &self.public_url[..Position::BeforePath]);
        let location = str::from_utf8(location.as_bytes()).ok()?;
        let target = Url::parse(&requested_url).ok()?.join(location).ok()?;
        if target.origin() != self.public_url.origin() && !self.is_push_address(&target) {
            return None;
        }
        target[Position::BeforePath..Position::AfterQuery].parse().ok()
    }

    fn is_push_address(&self, url: &Url) -> bool {
        let (
            PushUrl::Tcp { host, port, .. },
            Ok(PushUrl::Tcp {
                host: other_host,
                port: other_port,
                ..
            }),
        ) = (&self.push_url, url.as_str().parse())
        else {
            return false;
        };
        *port == other_port && (*host == other_host || host == "localhost" || other_host == "localhost")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_location_on_same_server_is_resolved() {
        let push_url = "http://127.0.0.1:8080/a/in".parse().unwrap();
        let resolver = RedirectResolver::new(&push_url, "https", "shop.example").unwrap();
        let cases = [
            ("/in/?x=1#part", Some("/in/?x=1")),
            ("next page", Some("/a/next%20page")),
            ("https://SHOP.example:443/in/", Some("/in/")),
            ("http://127.0.0.1:8080/in/", Some("/in/")),
            ("http://localhost:8080/in/", Some("/in/")),
            ("http://shop.example/in/", None),
            ("https://127.0.0.1:8080/in/", None),
            ("http://127.0.0.1:7070/v1/drain", None),
            ("http://127.0.0.2:8080/in/", None),
            ("//other.example/in/", None),
            ("http://127.0.0.1:8080@other.example/", None),
            ("unix:/run/app.sock:/in", None),
            ("http://[", None),
        ];
        for (location, expected_path) in cases {
            let path = resolver.resolve_path(&Uri::from_static("/a/in"), &HeaderValue::from_static(location));
            assert_eq!(
                path.map(|path| path.to_string()).as_deref(),
                expected_path,
                "{location}"
            );
        }
    }
}
