//! Signing in with a token. The browser then holds a session of its own, and never the token.

use axum::Form;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use maud::{Markup, html};
use serde::Deserialize;

use super::{App, Problem, Refusal, layout};
use crate::domain::text::digest;
use crate::operator::tokens::secret;
use crate::store::tokens::{self, Scope, Token};

const COOKIE: &str = "tenant_purge_session";

pub struct Session {
    pub token: Token,
    pub deployment: String,
    secret: String,
}

impl FromRequestParts<App> for Session {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let sign_in = || Redirect::to("/sign-in").into_response();
        let secret = CookieJar::from_headers(&parts.headers)
            .get(COOKIE)
            .map(|cookie| cookie.value().to_owned())
            .ok_or_else(sign_in)?;
        let found = async { tokens::of_session(&mut *app.begin().await?, &digest(&secret)).await };
        let token = found.await.map_err(|_| unavailable().into_response())?.ok_or_else(sign_in)?;
        Ok(Self { token, deployment: app.name().to_owned(), secret })
    }
}

fn unavailable() -> Refusal {
    Problem::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "The database is out of reach, or is a copy that has not been adopted.",
    )
    .into()
}

fn forged() -> Refusal {
    Problem::new(StatusCode::FORBIDDEN, "This form did not come from this session's pages.").into()
}

impl Session {
    /// Another site can make the browser send the cookie, but cannot read it to work this out.
    fn csrf(&self) -> String {
        digest(format!("form {}", self.secret))
    }

    pub fn proof(&self) -> Markup {
        html! { input type="hidden" name="csrf" value=(self.csrf()); }
    }

    pub(super) fn check(&self, given: &str) -> Result<(), Refusal> {
        // Hashed again, so that the time of the comparison tells nothing.
        if digest(given) == digest(self.csrf()) { Ok(()) } else { Err(forged()) }
    }
}

fn page(error: Option<&str>) -> Markup {
    let body = html! {
        form.card.narrow method="post" action="/sign-in" {
            h1 { "tenant-purge" }
            @if let Some(error) = error { p.alert role="alert" { (error) } }
            label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
            button.primary { "Sign in" }
            p.quiet { "Make one with " code { "tenant-purge token create" } "." }
        }
    };
    layout::document("Sign in", html! {}, body)
}

pub async fn form() -> Markup {
    page(None)
}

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
) -> Result<Response, Refusal> {
    if headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin") {
        return Err(forged());
    }
    let (hash, session, mut tx) =
        (digest(fields.token.trim()), secret(), app.begin().await.map_err(|_| unavailable())?);
    if !tokens::find(&mut tx, &hash).await?.is_some_and(|token| token.scopes.contains(&Scope::Read)) {
        return Ok((
            StatusCode::UNAUTHORIZED,
            page(Some("That token is unknown, is revoked, or lacks the scope read.")),
        )
            .into_response());
    }
    tokens::open_session(&mut tx, &digest(&session), &hash).await?;
    app.commit(tx).await?;
    let is_https = headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let cookie =
        Cookie::build((COOKIE, session)).path("/").http_only(true).same_site(SameSite::Strict).secure(is_https);
    Ok((jar.add(cookie), Redirect::to("/")).into_response())
}

pub(super) async fn sign_out(
    session: Session,
    State(app): State<App>,
    jar: CookieJar,
    Form(fields): Form<Fields>,
) -> Result<Response, Refusal> {
    session.check(&fields.csrf)?;
    let mut tx = app.begin().await?;
    tokens::close_session(&mut tx, &digest(&session.secret)).await?;
    app.commit(tx).await?;
    Ok((jar.remove(Cookie::build(COOKIE).path("/")), Redirect::to("/sign-in")).into_response())
}
