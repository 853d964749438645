"""The fields and shapes that several of OpenAI's APIs share."""
