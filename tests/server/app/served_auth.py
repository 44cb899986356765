"""Each user has what they made, by a filter on the metadata."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
async def authenticate(authorization):
    name, _, secret = (authorization or "").removeprefix("Bearer ").partition(":")
    if not secret:
        raise Auth.exceptions.HTTPException(401, "Who are you?")
    return {"identity": name, "permissions": ["chat"], "secret": secret}


@auth.on
async def own(ctx, value):
    if ctx.user.identity == "banned":
        return False
    owner = {"owner": ctx.user.identity}
    value.setdefault("metadata", {}).update(owner)
    return owner
