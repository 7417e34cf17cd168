-- Which team pays for a device of someone who is in several. Claude Code has no way to name one.
ALTER TABLE sign_ins ADD COLUMN team TEXT;
