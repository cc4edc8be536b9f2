//! Signing in to the console and out of it, and protection against cross-site request forgery (CSRF).
//!
//! An operator signs in with a token. The browser then stores a random session secret in a cookie, and never the token.

use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use maud::{Markup, html};
use serde::Deserialize;

use super::{App, ErrorPage, Problem, layout};
use crate::domain::fault::Fault;
use crate::domain::text::digest;
use crate::operator::tokens::secret;
use crate::store::tokens::{self, Scope, Token};

const COOKIE: &str = "tenant_purge_session";

/// A signed-in operator. As an extractor, it redirects anyone else to the sign-in page.
pub struct Session {
    pub token: Token,
    pub deployment: String,
    /// The value of the session cookie. The database has only its hash.
    secret: String,
}

impl FromRequestParts<App> for Session {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let to_sign_in = || Redirect::to("/sign-in").into_response();
        let cookies = CookieJar::from_headers(&parts.headers);
        let secret = cookies.get(COOKIE).ok_or_else(to_sign_in)?.value().to_owned();
        let lookup = async { tokens::of_session(&mut *app.control.begin_checked().await?, &digest(&secret)).await };
        let found = lookup.await.map_err(|_| unavailable().into_response())?;
        let token = found.ok_or_else(to_sign_in)?;
        Ok(Self { token, deployment: app.name().to_owned(), secret })
    }
}

/// The page for a database error before the caller is authenticated. It leaves out the error's details on purpose.
fn unavailable() -> ErrorPage {
    let why = "The database cannot be reached, or is a copy that has not been adopted.";
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, why).into()
}

fn forged_form() -> ErrorPage {
    Problem::new(StatusCode::FORBIDDEN, "This form did not come from this session's pages.").into()
}

impl Session {
    /// Derives the CSRF token from the cookie. Another site can make the browser send the cookie, but cannot read it,
    /// and so cannot compute the token.
    fn csrf_token(&self) -> String {
        digest(format!("form {}", self.secret))
    }

    /// Renders the hidden field that every form of a signed-in operator must have.
    pub fn csrf_field(&self) -> Markup {
        html! { input type="hidden" name="csrf" value=(self.csrf_token()); }
    }

    pub(super) fn verify_csrf(&self, given: &str) -> Result<(), ErrorPage> {
        // Hashes are compared, so that the comparison's timing reveals nothing about the token.
        if digest(given) == digest(self.csrf_token()) { Ok(()) } else { Err(forged_form()) }
    }
}

fn sign_in_page(error: Option<&str>) -> Markup {
    let body = html! {
        form.card.narrow method="post" action="/sign-in" {
            h1 { "tenant-purge" }
            @if let Some(error) = error { p.alert role="alert" { (error) } }
            label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
            button.primary { "Sign in" }
            p.quiet { "Create a token with " code { "tenant-purge token create" } "." }
        }
    };
    layout::document("Sign in", html! {}, body)
}

pub async fn form() -> Markup {
    sign_in_page(None)
}

/// The fields of the sign-in form and of the sign-out form.
#[derive(Deserialize)]
pub struct Fields {
    #[serde(default)]
    token: String,
    #[serde(default)]
    csrf: String,
}

pub(super) async fn sign_in(
    State(app): State<App>,
    headers: HeaderMap,
    jar: CookieJar,
    Form(fields): Form<Fields>,
) -> Result<Response, ErrorPage> {
    // There is no session yet, and so no CSRF token. Instead, `Sec-Fetch-Site` says whether another site sent the form.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin") {
        return Err(forged_form());
    }
    let token_hash = digest(fields.token.trim());
    let mut tx = app.control.begin_checked().await.map_err(|_| unavailable())?;
    let token = tokens::find(&mut tx, &token_hash).await.map_err(|_| unavailable())?;
    if !token.is_some_and(|token| token.scopes.contains(&Scope::Read)) {
        let page = sign_in_page(Some("That token is unknown, is revoked, or lacks the scope read."));
        return Ok((StatusCode::UNAUTHORIZED, page).into_response());
    }
    let session_secret = secret();
    tokens::open_session(&mut tx, &digest(&session_secret), &token_hash).await?;
    tx.commit().await.map_err(Fault::from)?;
    let is_https = headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let cookie =
        Cookie::build((COOKIE, session_secret)).path("/").http_only(true).same_site(SameSite::Strict).secure(is_https);
    Ok((jar.add(cookie), Redirect::to("/")).into_response())
}

pub(super) async fn sign_out(
    session: Session,
    State(app): State<App>,
    jar: CookieJar,
    Form(fields): Form<Fields>,
) -> Result<Response, ErrorPage> {
    session.verify_csrf(&fields.csrf)?;
    let mut tx = app.control.begin_checked().await?;
    tokens::close_session(&mut tx, &digest(&session.secret)).await?;
    tx.commit().await.map_err(Fault::from)?;
    Ok((jar.remove(Cookie::build(COOKIE).path("/")), Redirect::to("/sign-in")).into_response())
}
